"""Text conventions that several packages must read identically."""

import re

# YAML front matter at the start of a Markdown text. Group 1 is the YAML.
FRONT_MATTER = re.compile(r"\A---[ \t]*\n(.{0,20000}?)\n(?:---|\.\.\.)[ \t]*(?:\n|\Z)", re.DOTALL)


def normalize_header(name: object) -> str:
    """Return a column or field name without case, spaces or punctuation, so that "Beg Bates" equals "BEG_BATES"."""
    return re.sub(r"[\W_]", "", str(name)).casefold()
