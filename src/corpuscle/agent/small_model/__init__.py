"""The explorer for models that are too small to choose their own tool calls."""
