"""The reference graph of one snapshot.

Edges are derived from the snapshot's paths, so a rename or a deletion cannot leave a stale edge. In the mention
tables, `written` is the target as it appears in the text, and `key` is its normalized form.
"""

import numpy as np
import polars as pl

from corpuscle.parsing.mentions import CONTAINER_SEPARATOR
from corpuscle.query.catalog.catalog import Catalog, list_path_and_ancestors
from corpuscle.query.catalog.derived_tables import declare_derived_table, declare_file_table, declare_incremental_table
from corpuscle.query.catalog.directories import get_directory_table
from corpuscle.query.catalog.incremental_tables import CatalogDelta
from corpuscle.query.catalog.row_mapping import REMOVED_ROW, ROW_DTYPE
from corpuscle.query.references import hrefs, name_keys
from corpuscle.query.references.name_resolution import SearchRange, find_nearest_candidates
from corpuscle.query.references.names import NameMatchRank, list_name_keys, match_names
from corpuscle.schemas.tables import compact_strings
from corpuscle.utils.concurrency import select_in_parallel
from corpuscle.utils.paths import get_parent_path

_KINDS_BY_SEARCH_RANGE = {
    SearchRange.SECTIONS: ["label"],
    SearchRange.BELOW: ["name", "phrase", "file"],
    SearchRange.ANYWHERE: ["wiki", "number"],
}
# Mentions of these kinds may be false positives, so they become edges only if they match a file.
_TENTATIVE_KINDS = ["phrase", "number", "image"]
_ARCHIVE_EXTENSION = r"(?i)\.(?:zip|7z|rar|tar|t?gz|bz2|xz|pst|ost|mbox)$"
_FISCAL_PERIOD = r"^(?:fy|cy) [0-9]+$"

IS_DEAD = pl.col("target").is_null() & pl.col("candidates").is_null()

_kind = pl.col("kind")
_key = pl.col("key")
_written = pl.col("written")
_candidates = pl.col("candidates")
_IS_DEFINITION = _kind.is_in(["part", "own number"])
_IS_LINK = _kind.is_in(["link", "image", "wiki"]) | ((_kind == "file") & _written.str.contains("/"))


def build_mention_key() -> pl.Expr:
    """Build the expression for the lookup key of a mention's `written` target."""
    base_name = _written.str.replace(r"#.*", "").str.extract(r"([^/]*)$")
    extension = base_name.str.extract(r"(\.[A-Za-z][A-Za-z0-9]{1,4})$").str.to_lowercase()
    is_path = _kind.is_in(["file", "wiki", "link", "image"])
    file_key = name_keys.build_key(name_keys.strip_extension(base_name)) + extension
    name = pl.when(is_path).then(base_name).otherwise(_written.str.replace(f"{CONTAINER_SEPARATOR}.*", ""))
    return pl.when(is_path & extension.is_not_null()).then(file_key).otherwise(name_keys.build_key(name))


@declare_file_table(name="mentions")
def _get_mentions(catalog: Catalog) -> pl.DataFrame:
    """Return one row per mention, with the catalog `row` of its file and its lookup `key`."""
    mentions = catalog.stored_rows.read_document_metadata(catalog.document_indexes, ["mentions"])
    mentions = mentions.with_columns(row=pl.int_range(pl.len(), dtype=ROW_DTYPE))
    mentions = mentions.explode("mentions").drop_nulls("mentions").unnest("mentions").rename({"target": "written"})
    keys = select_in_parallel(mentions.select("kind", "written").unique(), pl.all(), key=build_mention_key())
    mentions = mentions.join(keys, on=["kind", "written"], maintain_order="left")
    return mentions.filter((_kind != "number") | ~_key.str.contains(_FISCAL_PERIOD))


def _add_paths(catalog: Catalog, mentions: pl.DataFrame) -> pl.DataFrame:
    return mentions.with_columns(catalog.paths.gather(mentions["row"]))


@declare_file_table(name="addresses")
def _get_address_hashes(catalog: Catalog) -> pl.DataFrame:
    """Return the hash of each `address` that the links in a file (`row`) can resolve to."""
    links = _add_paths(catalog, _get_mentions(catalog).table.filter(_IS_LINK))
    addresses = hrefs.list_candidate_addresses(links.select("path", id="row", href="written"))
    return addresses.select(pl.col("address").hash(), row="id")


def _drop_first_word(mentions: pl.DataFrame) -> pl.DataFrame:
    """Drop the first word of each name: "the Acme Escrow Agreement" may refer to a file titled "Escrow Agreement"."""
    names = mentions.filter(_kind.is_in(["name", "phrase"])).filter(~_key.str.contains(" to "))
    return names.with_columns(_key.str.extract("^[^ ]+ ([^ ]+ .+)")).drop_nulls("key")


def _resolve_names(catalog: Catalog, mentions: pl.DataFrame, definitions: pl.DataFrame) -> pl.DataFrame:
    """Return `id` and `candidates` for the mentions that match a name. A self-mention's only candidate is its file."""
    shortened_mentions = _drop_first_word(mentions)
    names = match_names(catalog, pl.concat([mentions["key"], shortened_mentions["key"]]), definitions)
    content = pl.when(pl.col("document") < 0).then(-1 - pl.col("row")).otherwise("document")
    names = names.hstack(catalog.files.select("path", "document")[names["row"]])
    names = names.with_columns(content=content).drop("document")
    exact_names = names.filter(pl.col("match_rank") < NameMatchRank.SUFFIX)

    def resolve_in_range(pending: pl.DataFrame, target_names: pl.DataFrame, search_range: SearchRange) -> pl.DataFrame:
        self_matches = pending.join(target_names, on=["key", "row"]).select("id", "row", self_rank="match_rank")
        matches = find_nearest_candidates(pending, target_names, search_range).join(self_matches, on="id", how="left")
        is_self_mention = pl.col("self_rank") <= pl.col("match_rank").clip(NameMatchRank.COMPONENT)
        self_candidate = pl.when(is_self_mention).then(pl.concat_list("row"))
        return matches.select("id", candidates=pl.coalesce(self_candidate, _candidates))

    match_tables = []
    for search_range, kinds in _KINDS_BY_SEARCH_RANGE.items():
        target_names = exact_names if search_range == SearchRange.ANYWHERE else names
        match_tables.append(resolve_in_range(mentions.filter(_kind.is_in(kinds)), target_names, search_range))
    match_tables.append(resolve_in_range(shortened_mentions, exact_names, SearchRange.BELOW))
    return pl.concat(match_tables).unique("id", keep="first")


def _resolve_embedded_exhibits(mentions: pl.DataFrame, parts: pl.DataFrame) -> pl.DataFrame:
    """Return `id` and `container_row` for labels whose exhibit is in the same document or in the one that they name."""
    labels = mentions.filter(kind="label").select(
        "id", "row", "key", container=_written.str.extract(f"{CONTAINER_SEPARATOR}(.*)")
    )
    containers = mentions.filter(_kind == "name", _candidates.list.len() == 1)
    containers = containers.select("row", container="written", named_row=_candidates.list.first())
    labels = labels.join(containers, on=["row", "container"], how="left")
    container_row = pl.when(pl.col("container").is_null()).then("row").otherwise("named_row")
    labels = labels.with_columns(container_row=container_row)
    labels = labels.join(parts, left_on=["container_row", "key"], right_on=["row", "key"], how="semi")
    return labels.select("id", "container_row")


def _build_attachment_edges(catalog: Catalog) -> pl.DataFrame:
    """Build an edge from each file to each of its attachments. Archive members are not attachments."""
    members = catalog.files.select("parent", target="path", target_row=pl.int_range(pl.len(), dtype=ROW_DTYPE))
    members = members.filter(~pl.col("parent").str.contains(_ARCHIVE_EXTENSION))
    last_row = max(0, len(catalog.paths) - 1)
    parent_rows = catalog.paths.search_sorted(members["parent"]).cast(ROW_DTYPE).clip(upper_bound=last_row)
    members = members.with_columns(row=parent_rows).filter(members["parent"] == catalog.paths.gather(parent_rows))
    name = pl.col("target").str.extract(r"([^/]*)$")
    return members.select("row", "target", "target_row", kind=pl.lit("attachment"), text=name, written=name)


def _resolve_mentions(catalog: Catalog, mentions: pl.DataFrame) -> pl.DataFrame:
    """Convert `mentions` to edges. For each file in it, `mentions` must contain all of that file's mentions."""
    paths = catalog.paths
    definitions = _get_mentions(catalog).table.filter(_IS_DEFINITION)
    mentions = _add_paths(catalog, mentions.filter(~_IS_DEFINITION).with_row_index("id"))
    parts = definitions.filter(kind="part").join(mentions, on="key", how="semi", maintain_order="left")
    parts = parts.select("row", "key", part="text").unique(["row", "key"], keep="first")

    links = mentions.filter(_IS_LINK).select("id", "path", href="written")
    # Snapshots do not record empty directories, so a link cannot resolve to one.
    directories = get_directory_table(catalog).table.filter(pl.col("files") > 0)["path"]
    resolved_links = hrefs.resolve_links(links, paths, directories)
    name_mentions = mentions.filter(~_kind.is_in(["link", "image"])).join(resolved_links, on="id", how="anti")
    mentions = mentions.join(_resolve_names(catalog, name_mentions, definitions), on="id", how="left")
    is_self_mention = (_candidates.list.len() == 1) & (_candidates.list.first() == pl.col("row"))
    embedded_exhibits = _resolve_embedded_exhibits(mentions, parts)
    mentions = mentions.filter(~is_self_mention.fill_null(False)).join(embedded_exhibits, on="id", how="left")

    single_candidate = pl.when(_candidates.list.len() == 1).then(_candidates.list.first())
    edges = mentions.join(resolved_links, on="id", how="left")
    edges = edges.with_columns(pl.coalesce("target_row", "container_row", single_candidate))
    edges = edges.with_columns(pl.coalesce("target", pl.lit(paths).gather("target_row")))
    edges = edges.with_columns(candidates=pl.when(pl.col("target").is_null()).then(_candidates))
    edges = edges.filter(~_kind.is_in(_TENTATIVE_KINDS) | pl.col("target").is_not_null() | _candidates.is_not_null())
    edges = edges.join(parts, left_on=["target_row", "key"], right_on=["row", "key"], how="left")
    # Spelling variants of one name are one reference. Links are compared as written, which preserves each anchor.
    dedupe_key = pl.when(_kind.is_in(["link", "wiki", "image"])).then(_written).otherwise(_key)
    edges = edges.with_columns(_kind.replace({"phrase": "name", "image": "link"}), dedupe_key=dedupe_key).sort("id")
    edges = edges.unique(["row", "kind", "dedupe_key", "target"], keep="first", maintain_order=True)
    return edges.select("row", "kind", "text", "written", "target", "target_row", "candidates", "part")


def _combine_edges(catalog: Catalog, *edge_tables: pl.DataFrame) -> pl.DataFrame:
    """Concatenate `edge_tables` and the attachment edges, sorted by source row."""
    return pl.concat([*edge_tables, _build_attachment_edges(catalog)], how="diagonal").sort("row", maintain_order=True)


def _find_affected_rows(catalog: Catalog, delta: CatalogDelta[Catalog]) -> pl.Series:
    """Return the rows of the changed files, and of files that mention their current or former names or addresses."""
    removed_rows = np.flatnonzero(delta.row_mapping.old_to_new_rows == REMOVED_ROW)
    changed_rows = {delta.anchor: removed_rows, catalog: delta.row_mapping.added_rows}
    keys = pl.concat(
        list_name_keys(version, rows, _get_mentions(version).table.filter(_IS_DEFINITION))
        for version, rows in changed_rows.items()
    )
    paths = pl.concat(version.paths.gather(rows) for version, rows in changed_rows.items())
    ancestors = {ancestor for path in set(map(get_parent_path, paths)) for ancestor in list_path_and_ancestors(path)}
    files = paths.to_frame("target").with_columns(target_row=pl.lit(None, ROW_DTYPE))
    addresses = hrefs.list_target_addresses(files, pl.Series(list(ancestors), dtype=pl.String))["address"].hash()
    mentions = _get_mentions(catalog).table.select("row", "kind", "key")
    referrers = [table.filter(_key.is_in(keys.implode())) for table in (mentions, _drop_first_word(mentions))]
    referrers.append(_get_address_hashes(catalog).table.filter(pl.col("address").is_in(addresses.implode())))
    return pl.concat([pl.Series(delta.row_mapping.added_rows, dtype=ROW_DTYPE), *(table["row"] for table in referrers)])


def _update_edges(catalog: Catalog, delta: CatalogDelta[Catalog], anchor_edges: pl.DataFrame) -> pl.DataFrame:
    """Remap the unaffected edges in `anchor_edges`, and resolve the mentions of the affected files again."""
    retained_edges = delta.row_mapping.remap_retained_rows(anchor_edges.filter(_kind != "attachment"))
    new_rows = pl.Series(delta.row_mapping.old_to_new_rows)
    is_affected = pl.col("row").is_in(_find_affected_rows(catalog, delta).implode())
    retained_edges = retained_edges.filter(~is_affected).with_columns(
        target_row=pl.lit(new_rows).gather("target_row"),
        candidates=_candidates.list.eval(pl.element().map_batches(new_rows.gather, ROW_DTYPE, is_elementwise=True)),
    )
    new_edges = _resolve_mentions(catalog, _get_mentions(catalog).table.filter(is_affected))
    return _combine_edges(catalog, retained_edges, new_edges)


@declare_incremental_table(_update_edges, name="edges")
def get_edges(catalog: Catalog) -> pl.DataFrame:
    """Return one row per reference, sorted by source `row` and then in text order.

    An edge without a `target` is ambiguous if it has `candidates`, and dead otherwise. For an exhibit embedded in
    the target, `part` is the label as spelled in the exhibit's heading.
    """
    return compact_strings(_combine_edges(catalog, _resolve_mentions(catalog, _get_mentions(catalog).table)))


@declare_derived_table(name="incoming")
def get_incoming_edges(catalog: Catalog) -> pl.DataFrame:
    """Return `target_row`, the source `row` and the `edge` index of each edge between two files, sorted by target."""
    edges = get_edges(catalog).table.select("target_row", "row", edge=pl.int_range(pl.len(), dtype=pl.Int64))
    return edges.filter(pl.col("target_row") != pl.col("row")).sort("target_row", "edge")


@declare_derived_table(name="degrees")
def get_degrees(catalog: Catalog) -> pl.DataFrame:
    """Return the in-degree (`backlinks`) and out-degree (`links`) of each catalog row, counting distinct files."""
    pairs = get_incoming_edges(catalog).table.select("row", "target_row").unique()
    zeros = pl.zeros(catalog.files.height, pl.Int32, eager=True)

    def count_pairs(column: str) -> pl.Series:
        counts = pairs[column].value_counts()
        return zeros.clone().scatter(counts[column], counts["count"])

    return pl.DataFrame({"backlinks": count_pairs("target_row"), "links": count_pairs("row")})
