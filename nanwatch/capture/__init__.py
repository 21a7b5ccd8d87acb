"""The hot path. It records and queues scans; it decides nothing and never waits for the device."""
