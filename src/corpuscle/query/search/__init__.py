"""Keyword, vector and hybrid search, and ranking."""
