"""Reads what Paddle and its toolkits save, without Paddle, and without running anything that a file names."""
