"""Glob patterns as regular expressions that Polars can run over a column of paths."""

import re

_TOKEN_PATTERN = re.compile(r"(?<![^/{,])\*\*/|\*\*|\[[!^]?\]?[^\]/]*\]|\\.|.", re.DOTALL)
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def escape_regex(literal: str) -> str:
    """Return a regular expression, in Rust's syntax, that matches exactly `literal`."""
    return re.sub(r"[\\.+*?()|\[\]{}^$#&~-]", r"\\\g<0>", literal)


def translate_glob(pattern: str) -> str:
    """Translate the glob `pattern` to an unanchored regular expression.

    `*` and `?` match within one path component, `**` matches across components, `[a-c]` is a character class, and
    `{x,y}` is an alternation. The file extension is case-insensitive, so `*.pdf` matches `A.PDF`. Everything else is
    case-sensitive.
    """
    parts = _TOKEN_PATTERN.findall(pattern)
    regex = []
    brace_depth = 0
    extension_indexes = _find_extension_indexes(parts)
    for index, part in enumerate(parts):
        if part in _WILDCARDS:
            regex.append(_WILDCARDS[part])
        elif part.startswith("[") and len(part) > 2:
            members = part[1:-1]
            is_negated = members[0] in "!^"
            characters = escape_regex(members[1:] if is_negated else members).replace("\\-", "-")
            regex.append(f"[^/{characters}]" if is_negated else f"[{characters}]")
        elif part == "{" and parts[index:].count("}") > brace_depth:
            regex.append("(?:")
            brace_depth += 1
        elif brace_depth and part in ",}":
            regex.append("|" if part == "," else ")")
            if part == "}":
                brace_depth -= 1
        else:
            regex.append(escape_regex(part[1:] if len(part) == 2 and part[0] == "\\" else part))
        if index in extension_indexes and part.lower() != part.upper():
            regex[-1] = f"(?i:{regex[-1]})"
    return f"(?s:{''.join(regex)})"


def _find_extension_indexes(parts: list[str]) -> set[int]:
    """Return the indexes of the parts that follow a dot within the last path component, in each `{x,y}` branch."""
    indexes: set[int] = set()
    current: list[int] | None = None  # the indexes since the dot; None before it
    outer: list[list[int] | None] = []  # `current` at each open brace
    for index, part in enumerate(parts):
        if part == "{":
            outer.append(current)
        elif part == "}" and outer:
            outer.pop()
        elif part == "," and outer:
            current = outer[-1]
        elif part.endswith("/"):
            indexes.difference_update(current or ())
            current = None
        elif current is not None:
            current.append(index)
            indexes.add(index)
        elif part in (".", "\\."):
            current = []
    return indexes
