"""Gets a run through a divergence: it keeps known-good snapshots and checkpoints, and rolls back to them."""
