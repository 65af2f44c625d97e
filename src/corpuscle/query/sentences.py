"""Regular expressions that match the whitespace between sentences."""

import re

# In documents, a period after a capital letter is usually part of an initial or an abbreviation such as "U.S.".
_SENTENCE_BOUNDARY = r"(?<=[a-z0-9)\"”][.!?])\s+(?=[A-Z(\"“*])"
# A blank line, or a line break before a table row, a heading or a list item.
_BLOCK_BOUNDARY = r"\n\s*\n|\n(?=\s*(?:[|#*•-]|\(?\w{1,3}[.)] ))"

SENTENCE_OR_LINE_BOUNDARY = re.compile(rf"\n|{_SENTENCE_BOUNDARY}")
SENTENCE_OR_BLOCK_BOUNDARY = re.compile(f"{_BLOCK_BOUNDARY}|{_SENTENCE_BOUNDARY}")
# In search queries, a sentence may end in a capital letter: "Consider the 10-K. What was the revenue?"
QUERY_SENTENCE_BOUNDARY = re.compile(r"(?<=[.?!])\s+(?=[A-Z])")
