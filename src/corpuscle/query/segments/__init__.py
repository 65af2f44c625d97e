"""Reads segments, in this process or on shards."""
