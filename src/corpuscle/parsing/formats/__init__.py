"""One parser per file format. `parsing/registry.py` lists them."""
