"""Holds everything that touches Paddle's private API. The rest of nanwatch uses only its public one.

`needed.py` lists the names that a Paddle must have. Add to it when you use a new one.
"""
