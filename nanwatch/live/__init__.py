"""The always-on part: cheap checks each step, and what to do when one fails."""
