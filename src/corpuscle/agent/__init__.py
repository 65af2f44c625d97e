"""The explorer: a model that calls the tools, and code that verifies its answer."""
