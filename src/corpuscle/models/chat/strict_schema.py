"""Converts a reply schema to the subset of JSON Schema that OpenAI's strict mode accepts, and replies back."""

import json
from typing import Any

from corpuscle.models.chat.reply_text import find_final_object

_WRAPPER_KEY = "reply"
_UNSUPPORTED_KEYWORDS = {"minLength", "maxLength", "pattern", "format", "minimum", "maximum", "minItems", "maxItems"}


def build_strict_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Return `schema` with an object at the root, every property required, and optional properties nullable."""
    if "properties" not in schema or "anyOf" in schema:
        schema = {"type": "object", "properties": {_WRAPPER_KEY: schema}, "required": [_WRAPPER_KEY]}
    return _convert(schema)


def _convert(schema: dict[str, Any]) -> dict[str, Any]:
    if "anyOf" in schema:
        return {"anyOf": [_convert(branch) for branch in schema["anyOf"]]}
    strict = {keyword: value for keyword, value in schema.items() if keyword not in _UNSUPPORTED_KEYWORDS}
    if "items" in schema:
        strict["items"] = _convert(schema["items"])
    if "properties" in schema:
        properties = {name: _convert(value) for name, value in schema["properties"].items()}
        for name in properties.keys() - set(schema.get("required", ())):
            properties[name] = {"anyOf": [properties[name], {"type": "null"}]}
        strict |= {"properties": properties, "required": list(properties), "additionalProperties": False}
    return strict


def restore_reply(text: str) -> str:
    """Undo the wrapper and the null properties of `build_strict_schema`. A server may have ignored the schema."""
    if (value := find_final_object(text)) is None:
        return text
    return json.dumps(_remove_nulls(value[_WRAPPER_KEY] if set(value) == {_WRAPPER_KEY} else value), ensure_ascii=False)


def _remove_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    return [_remove_nulls(item) for item in value] if isinstance(value, list) else value
