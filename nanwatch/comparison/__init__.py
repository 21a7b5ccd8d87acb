"""Finds the op at which two devices start to disagree on one step, even if no value is NaN."""
