"""Implements the command line, with one module for each command.

A command's `configure(parser)` adds its arguments, and its `main(args)` runs it and returns the exit status. `cli.py`
lists the commands. A command that needs Paddle runs it in a worker process.
"""
