"""Runs the command line for `python -m nanwatch`."""

import sys

from .cli import main

sys.exit(main())
