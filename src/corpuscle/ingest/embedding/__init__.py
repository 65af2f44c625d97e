"""Embeds chunks and commits their vectors."""
