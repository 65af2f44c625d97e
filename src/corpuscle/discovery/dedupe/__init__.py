"""Exact duplicates, near-duplicates and email threads."""
