"""Holds one file for each cause. Its `detect` takes evidence, and returns an Explanation or None."""
