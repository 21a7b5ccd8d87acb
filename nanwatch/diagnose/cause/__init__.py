"""Finds why the value became non-finite."""
