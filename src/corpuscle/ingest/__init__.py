"""Change detection, parse scheduling, segment building and embedding."""
