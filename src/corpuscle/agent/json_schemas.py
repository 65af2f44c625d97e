"""Builders of the JSON schemas that constrain model replies."""

from collections.abc import Iterable
from typing import Any

Schema = dict[str, Any]


def build_object_schema(properties: Schema, required: list[str] | None = None) -> Schema:
    """Return the schema of an object with only `properties`. `required` defaults to all of them."""
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def build_array_schema(items: Schema, min_items: int, max_items: int) -> Schema:
    """Return the schema of an array of `min_items` to `max_items` elements."""
    return {"type": "array", "items": items, "minItems": min_items, "maxItems": max_items}


def build_string_schema(max_chars: int | None = None) -> Schema:
    """Return the schema of a string. Keep `max_chars` small: a grammar expands it to one rule per character."""
    return {"type": "string", **({"maxLength": max_chars} if max_chars else {})}


def build_enum_schema(values: Iterable[str]) -> Schema:
    """Return the schema of a string that is one of `values`."""
    return {"type": "string", "enum": list(dict.fromkeys(values))}
