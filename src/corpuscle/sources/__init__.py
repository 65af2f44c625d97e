"""Source connectors and their registry."""
