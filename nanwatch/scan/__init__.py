"""Finds NaN and Inf in many tensors at once: with nanwatch's kernel on CUDA, in place on the CPU, else with Paddle."""
