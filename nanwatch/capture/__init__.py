"""Records each step and queues its scans. This is the hot path: it decides nothing and never waits for the device."""
