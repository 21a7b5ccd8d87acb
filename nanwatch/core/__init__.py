"""Arrays, op calls and their traits, call sites and trees. Nothing here imports Paddle."""
