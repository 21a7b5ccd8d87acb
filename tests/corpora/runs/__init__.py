"""Whole training runs: some that diverge, and some that are healthy but noisy."""
