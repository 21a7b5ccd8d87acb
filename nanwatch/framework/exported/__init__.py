"""Reads exported models, and runs them op by op in dynamic-graph mode, so that an observer sees each op."""
