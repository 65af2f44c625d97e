"""Runs stages on Ray."""
