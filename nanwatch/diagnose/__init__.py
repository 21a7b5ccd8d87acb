"""Finds the op behind a harmful value, and its cause. `diagnosis.py` gives the order. The result is plain data."""
