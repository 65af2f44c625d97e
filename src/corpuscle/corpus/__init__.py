"""The Python interface: `Corpus` and `View`."""
