"""Checks the installation: what can be read off at once, and what takes running ops."""
