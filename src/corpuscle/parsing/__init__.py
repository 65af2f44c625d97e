"""Converts bytes to Markdown, pages and chunks. Imports neither Ray nor storage."""
