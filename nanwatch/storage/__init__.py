"""The files that nanwatch writes and reads. Nothing here imports Paddle."""
