"""Writes and reads nanwatch's files, and reads Paddle's checkpoints. Nothing here imports Paddle."""
