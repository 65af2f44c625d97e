"""Uploads, notes, directories and downloads."""
