"""Boolean and proximity search terms."""
