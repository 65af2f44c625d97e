"""Filters, outlines, versions and history of files."""
