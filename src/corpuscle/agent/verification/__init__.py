"""Verifies an answer's quotes and numbers against the stored text."""
