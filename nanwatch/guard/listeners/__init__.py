"""Turns Paddle's events into checks. A listener decides nothing about a fault."""
