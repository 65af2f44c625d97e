"""Builds and runs user-supplied regular expressions on Polars's linear-time Rust engine."""

import unicodedata

import numpy as np
import polars as pl
from numpy.typing import NDArray

from corpuscle.schemas.errors import BadRequestError
from corpuscle.utils.concurrency import CORE_COUNT, map_in_parallel
from corpuscle.utils.globs import escape_regex, translate_glob
from corpuscle.utils.paths import get_descendant_bounds

_MIN_TEXTS_PER_THREAD = 20_000


def validate_regex(regex: str, raw_pattern: str) -> str:
    """Return `regex` if it compiles. Otherwise raise `BadRequestError`, quoting the user's `raw_pattern`."""
    try:
        pl.Series([""]).str.contains(regex)
    except pl.exceptions.ComputeError as error:
        lines = str(error).split("\n\nThis error occurred")[0].strip().splitlines()
        cause = next((line for line in lines if line.startswith("error: ")), lines[0]).removeprefix("error: ")
        raise BadRequestError(f"cannot use the pattern {raw_pattern!r}: {cause}") from error
    return regex


def list_unicode_variants(name: str) -> list[str]:
    """Return `name`, then its NFC and NFD forms. macOS stores file names as NFD; keyboards produce NFC."""
    return list(dict.fromkeys([name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)]))


def build_literal_regex(name: str) -> str:
    """Build a regex that matches any Unicode variant of `name`."""
    return f"(?:{'|'.join(map(escape_regex, list_unicode_variants(name)))})"


def build_glob_regex(glob: str) -> str:
    """Build a regex for `glob` and its Unicode variants.

    A glob with a character class is not normalized, because decomposing [é] would change its meaning.
    """
    return f"(?:{'|'.join(map(translate_glob, [glob] if '[' in glob else list_unicode_variants(glob)))})"


def build_path_regex(glob: str, directory: str, end: str = "$") -> str:
    """Build a regex over paths. A `glob` that starts with / is absolute; others match at any depth in `directory`."""
    if glob.startswith("/"):
        start = "^"
    elif directory == "/":
        start = "/"  # without an anchor, the engine skips directly to the pattern's literals
    else:
        start = f"^{build_literal_regex(get_descendant_bounds(directory)[0])}(?s:.*/)?"
    return validate_regex(f"{start}{build_glob_regex(glob.removeprefix('./'))}{end}", glob)


def match_texts(texts: pl.Series, regex: str) -> NDArray[np.bool_]:
    """Return whether each of `texts` matches `regex`. A long series is split across threads."""
    slice_length = max(_MIN_TEXTS_PER_THREAD, len(texts) // CORE_COUNT + 1)
    slices = [texts.slice(offset, slice_length) for offset in range(0, len(texts) + 1, slice_length)]
    return np.concatenate(map_in_parallel(lambda text_slice: text_slice.str.contains(regex).to_numpy(), slices))
