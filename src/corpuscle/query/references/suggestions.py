"""Link suggestions: a target for a dead reference, a link for an unlinked title, and a hub for an orphan."""

import difflib
from collections.abc import Iterator
from typing import Literal

import numpy as np
import polars as pl

from corpuscle.query.catalog.catalog import Catalog
from corpuscle.query.catalog.derived_tables import declare_derived_table
from corpuscle.query.catalog.row_mapping import ROW_DTYPE
from corpuscle.query.context import QueryContext
from corpuscle.query.references import graph, name_keys
from corpuscle.query.references.listing import get_outgoing_edges
from corpuscle.query.references.name_resolution import SearchRange, find_nearest_candidates
from corpuscle.query.references.names import get_name_keys, get_titles, match_names
from corpuscle.query.references.title_mentions import find_title_mentions
from corpuscle.schemas.results import Result
from corpuscle.schemas.status import READABLE
from corpuscle.utils.paths import get_base_name, get_parent_path

_MAX_NEIGHBOURS_COMPARED = 500
_MAX_CHARS_SEARCHED = 50_000
_MAX_HUB_CANDIDATES = 50_000
_MIN_TITLE_CHARS = 4


class Suggestion(Result):
    """A suggested link from `path` to `target`."""

    path: str
    target: str
    text: str
    reason: Literal["dead reference", "unlinked mention", "orphan"]

    def render(self) -> str:
        """Render the suggestion on one line."""
        return f"{self.path}  {self.text} -> {self.target}  ({self.reason})"


@declare_derived_table(name="namesakes")
def _get_same_name_targets(catalog: Catalog) -> pl.DataFrame:
    """Map each dead `edge` to the nearest file (`target_row`) with the same name, in any directory."""
    paths = catalog.paths
    dead_edges = graph.get_edges(catalog).table.with_row_index("id").filter(graph.IS_DEAD, pl.col("kind") != "label")
    dead_edges = dead_edges.select("id", "kind", key=graph.build_mention_key(), path=pl.lit(paths).gather("row"))
    # The extension is ignored, because the target's may have changed.
    dead_edges = dead_edges.with_columns(name_keys.strip_extension(pl.col("key")))
    no_definitions = pl.Schema({"row": ROW_DTYPE, "kind": pl.String, "key": pl.String}).to_frame()
    names = match_names(catalog, dead_edges["key"], no_definitions)
    names = names.with_columns(path=paths.gather(names["row"]), content="row")
    matches = find_nearest_candidates(dead_edges, names, SearchRange.ANYWHERE)
    matches = matches.filter(pl.col("candidates").list.len() == 1)
    return matches.select(edge=pl.col("id").cast(pl.Int64), target_row=pl.col("candidates").list.first()).sort("edge")


def _get_neighbour_rows(context: QueryContext, catalog_row: int, directory: str) -> range:
    directory_rows = context.catalog.find_rows_below(directory)
    radius = _MAX_NEIGHBOURS_COMPARED // 2
    return range(max(directory_rows.start, catalog_row - radius), min(directory_rows.stop, catalog_row + radius))


def _suggest_repairs(context: QueryContext, catalog_row: int, path: str) -> Iterator[tuple[int, str]]:
    """Yield (target row, reference text) for each dead reference that matches a file name exactly or approximately."""
    first_edge = graph.get_edges(context.catalog).find_value_range("row", catalog_row).start
    edges = get_outgoing_edges(context, catalog_row).with_row_index("edge", first_edge)
    dead_edges = edges.filter(graph.IS_DEAD, pl.col("kind") != "label")
    if not dead_edges.height:
        return
    neighbour_rows = _get_neighbour_rows(context, catalog_row, get_parent_path(path))
    stems = get_name_keys(context.catalog).series["stem"][neighbour_rows.start : neighbour_rows.stop]
    rows_by_stem = dict(zip(stems, neighbour_rows, strict=True))
    dead_edges = dead_edges.select("edge", "written", key=name_keys.strip_extension(graph.build_mention_key()))
    targets = _get_same_name_targets(context.catalog)
    for edge_index, reference_text, key in dead_edges.iter_rows():
        if target_rows := targets["target_row"][targets.find_value_range("edge", edge_index)].tolist():
            yield target_rows[0], reference_text
        elif similar_stems := difflib.get_close_matches(key, rows_by_stem, n=1, cutoff=0.85):
            yield rows_by_stem[similar_stems[0]], reference_text


def _find_hub_row(context: QueryContext, catalog_row: int, path: str) -> int | None:
    """Return the other file with the highest out-degree, in the nearest ancestor of `path` that has such a file."""
    out_degrees = graph.get_degrees(context.catalog)["links"]
    while (path := get_parent_path(path)) != "/":
        directory_rows = context.catalog.find_rows_below(path)
        degrees = out_degrees[directory_rows.start : directory_rows.stop]
        for offset in np.argsort(-degrees[:_MAX_HUB_CANDIDATES], kind="stable")[:2]:
            hub_row = directory_rows.start + int(offset)
            if degrees[offset] and hub_row != catalog_row:
                return hub_row
    return None


def suggest_links(context: QueryContext, catalog_row: int) -> list[Suggestion]:
    """Suggest links from the file at `catalog_row` and, if it is an orphan, one link to it."""
    document = context.read_document_at(catalog_row)
    paths = context.catalog.paths
    suggestions = [
        Suggestion(path=document.path, target=paths[target_row], text=text, reason="dead reference")
        for target_row, text in _suggest_repairs(context, catalog_row, document.path)
        if target_row != catalog_row
    ]
    linked_paths = {
        document.path,
        *get_outgoing_edges(context, catalog_row)["target"],
        *(suggestion.target for suggestion in suggestions),
    }
    suggestions += [
        Suggestion(path=document.path, target=paths[target_rows[0]], text=text, reason="unlinked mention")
        for text, target_rows in find_title_mentions(context, document.markdown[:_MAX_CHARS_SEARCHED]).items()
        if len(target_rows) == 1 and len(text) >= _MIN_TITLE_CHARS and paths[target_rows[0]] not in linked_paths
    ]
    is_orphan = document.status in READABLE and not graph.get_degrees(context.catalog)["backlinks"][catalog_row]
    if is_orphan and (hub_row := _find_hub_row(context, catalog_row, document.path)) is not None:
        text = get_titles(context.catalog).series["title"][catalog_row] or get_base_name(document.path)
        suggestions.append(Suggestion(path=paths[hub_row], target=document.path, text=text, reason="orphan"))
    return suggestions
