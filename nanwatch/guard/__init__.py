"""Decides whether a step did harm, and acts on it."""
