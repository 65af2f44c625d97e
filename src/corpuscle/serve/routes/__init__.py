"""HTTP routes that are not generated from a tool."""
