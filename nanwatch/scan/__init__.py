"""Fused finite checks: nanwatch's own kernel on CUDA, NumPy views on the CPU, Paddle's ops elsewhere."""
