"""Batch question answering."""
