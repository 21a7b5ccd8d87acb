"""One module for each command. A command that needs Paddle runs it in a worker process."""
