"""Everything that touches Paddle's private API. The rest of nanwatch uses only its public one."""
