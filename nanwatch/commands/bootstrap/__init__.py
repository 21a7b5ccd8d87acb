"""Holds the `sitecustomize` module that starts nanwatch. `nanwatch run` puts this folder on PYTHONPATH."""
