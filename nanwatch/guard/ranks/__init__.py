"""How the ranks of a job agree on a fault. A process that runs alone needs only `single.py` and `vote.py`."""
