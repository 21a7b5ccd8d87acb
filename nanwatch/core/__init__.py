"""Arrays, op calls and their traits, call sites and trees: plain Python and NumPy."""
