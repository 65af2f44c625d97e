"""The `match` and `exceptions` tools."""
