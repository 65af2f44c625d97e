"""The read-only tools, and the per-user context of one snapshot that they query."""
