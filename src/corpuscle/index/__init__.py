"""Builds and reads the word and vector indexes of one segment."""
