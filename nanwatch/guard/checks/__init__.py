"""One frozen class for each trigger: what to scan, how to diagnose it, how to undo it, and what clean means."""
