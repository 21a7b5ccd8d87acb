"""Runs a recorded step, or one op of it, again."""
