"""Files and renderers. Nothing here imports Paddle, so reports open on any machine."""
