"""The command-line interface: parses arguments, calls `Corpus` and prints results."""
