"""Emulates mixed precision on a float32 model, to find what would overflow before it does."""
