"""Finds where two devices part on one step, with no NaN to go by."""
