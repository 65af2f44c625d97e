"""Which file refers to which: the mentions in each text, resolved against the paths of one snapshot."""
