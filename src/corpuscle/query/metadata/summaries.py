"""Summaries of files and directories, which listings show so that a reader can choose what to open."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from corpuscle.query.context import QueryContext
from corpuscle.query.references import graph
from corpuscle.query.references.names import get_titles
from corpuscle.utils.paths import get_descendant_bounds
from corpuscle.utils.text_patterns import FRONT_MATTER

_DESCRIPTION_FILE_STEMS = ("README", "Readme", "readme", "index", "_index")
_PAGE_EXTENSIONS = ("", ".md", ".mdx", ".markdown", ".txt", ".rst", ".html", ".htm")
_MAX_DESCRIPTION_CHARS = 400


class FileSummary(NamedTuple):
    title: str | None
    status: str
    backlinks: int


def summarize_files(context: QueryContext, rows: Sequence[int] | NDArray[np.int64]) -> list[FileSummary]:
    """Return the title, status and backlink count of the files at the catalog `rows`."""
    row_array = np.asarray(rows, np.int64)
    backlink_counts = graph.get_degrees(context.catalog)["backlinks"][row_array].tolist()
    return list(
        map(
            FileSummary,
            get_titles(context.catalog).get_values("title", row_array),
            context.catalog.columns.get_values("status", row_array),
            backlink_counts,
            strict=True,
        )
    )


def get_directory_description(context: QueryContext, directory: str) -> str | None:
    """Return the description set by the owner, or the title and first paragraph of the README or index page."""
    if (description := context.access.get_description(directory)) is not None:
        return description
    prefix = get_descendant_bounds(directory)[0]
    for stem in _DESCRIPTION_FILE_STEMS:
        for row in context.catalog.find_rows_with_prefix(prefix + stem)[:20]:
            is_page = context.catalog.paths[row].removeprefix(prefix + stem).lower() in _PAGE_EXTENSIONS
            if is_page and (text := context.read_document_at(row).markdown[:10_000]):
                return _extract_description(text)
    return None


def _extract_description(markdown: str) -> str | None:
    if front_matter := FRONT_MATTER.match(markdown):
        markdown = markdown[front_matter.end() :]
        if description_match := re.search(r"(?m)^description: *[\"']?(\w.*?)[\"']?$", front_matter[1]):
            markdown = description_match[1]
    markdown = re.sub(r"!\[[^\]]*\]\([^)]*\)|<[^<>]*>", "", markdown)
    markdown = re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", markdown)
    blocks = [block for block in re.split(r"\n\s*\n|(?m:^(#.*)$)", markdown) if block and re.search(r"\w", block)]
    heading = [blocks[0].lstrip("# ")] if blocks and blocks[0].startswith("#") else []
    paragraph = [" ".join(block.split()) for block in blocks if not block.startswith("#")][:1]
    text = " — ".join([*heading, *paragraph])
    return text[: _MAX_DESCRIPTION_CHARS - 1] + "…" if len(text) > _MAX_DESCRIPTION_CHARS else text or None
