"""The sorted paths of one snapshot, and the tables derived from them."""
