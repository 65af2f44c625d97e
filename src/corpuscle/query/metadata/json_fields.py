"""Reads keys and values from the `metadata` column, which has one JSON object per document."""

import json

import polars as pl

# Matching the serialized keys is much faster than parsing each object. It also finds the keys of nested objects.
_KEY_PATTERN = r'[{,] ?"(?:[^"\\]|\\.)*":'


def list_metadata_keys(metadata: pl.Series) -> list[str]:
    """Return the distinct keys of the JSON objects in `metadata`, sorted."""
    matches = metadata.drop_nulls().str.extract_all(_KEY_PATTERN).explode().drop_nulls().unique()
    return sorted({json.loads(match[1:-1]) for match in matches})


def select_metadata_value(key: str) -> pl.Expr:
    """Build an expression for the value of `key` in the `metadata` column, as a string or null."""
    return pl.col("metadata").str.json_path_match(f"$[{json.dumps(key, ensure_ascii=False)}]")
