"""Chat model clients."""
