"""Turns faults and saved runs into text, pages and scripts. Nothing here imports Paddle, so reports open anywhere."""
