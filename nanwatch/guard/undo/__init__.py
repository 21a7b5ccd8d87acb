"""What a skip or a stop puts back. Each thread has one `UndoLog`."""
