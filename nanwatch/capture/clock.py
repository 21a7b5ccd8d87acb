"""Orders the events of all threads. `next(clock)` returns a time that is later than any before it."""

import itertools

clock = itertools.count()
