"""`nanwatch run` puts this folder on PYTHONPATH."""
