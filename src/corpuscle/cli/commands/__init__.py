"""The commands, grouped by feature."""
