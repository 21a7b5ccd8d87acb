"""Checks the installation, both by reading its versions and by running ops."""
