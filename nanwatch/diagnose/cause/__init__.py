"""Finds why a value became non-finite.

`order.py` lists the detectors, and says how to add one. `search.py` gathers the evidence and asks them.
"""
