"""From a harmful value to its cause: tape, replay, trace, blame, verdict. The result is plain data."""
