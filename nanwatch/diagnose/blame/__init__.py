"""Finds which op, or which tensor from outside the step, a non-finite value came from."""
