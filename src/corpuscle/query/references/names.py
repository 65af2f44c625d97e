"""The title of each file, and the names by which other files can refer to it."""

from collections.abc import Iterator, Sequence
from enum import IntEnum

import polars as pl

from corpuscle.parsing.mentions import LABELS, PLURAL_LABELS
from corpuscle.query.catalog.catalog import Catalog
from corpuscle.query.catalog.derived_tables import declare_row_table
from corpuscle.query.catalog.row_mapping import ROW_DTYPE, IndexArray
from corpuscle.query.references import name_keys
from corpuscle.utils.concurrency import select_in_parallel

_DIGITS = "[0-9]{2,}"
_DOCUMENT_NUMBER_PATTERNS = (
    "([0-9]{3,}(?: [0-9]+)*)",
    "^((?:[a-z]+ ){1,3}[0-9]{2,}(?: [0-9]+)*)",
    "^((?:[a-z]+ ){1,3}[0-9]{3,})",
)
_MAX_FILTER_SUBSTRINGS = 2000
# Default values that applications write to the title property if the author set none.
_PLACEHOLDER_TITLE = (
    r"(?i)^\W*(?:untitled|anonymous|unknown|none|(?:word )?document ?[0-9]*|(?:powerpoint )?presentation|slide 1)?\W*$"
    r"|^microsoft \w+ - |\.(?:docx?|xlsx?|pptx?|pdf|rtf|html?|txt|indd|qxd|dvi|tex)$|^[0-9\W]+$"
)


class NameMatchRank(IntEnum):
    """How closely a name matches a file. Lower is better."""

    FULL = 0  # the title or file name
    COMPONENT = 1  # a label, number or phrase in the title or file name
    SUFFIX = 2  # the last words of such a phrase, or an exhibit embedded in the file


@declare_row_table(name="titles")
def get_titles(catalog: Catalog) -> pl.DataFrame:
    """Return each file's `title` and the `heading` that its text starts with."""
    declared_title = pl.when(~pl.col("title").str.contains(_PLACEHOLDER_TITLE)).then(pl.col("title").str.head(200))
    metadata = catalog.stored_rows.read_document_metadata(catalog.document_indexes, ("title", "heading"))
    return metadata.select("heading", title=pl.coalesce(declared_title, "heading"))


@declare_row_table(name="spelled")
def get_name_keys(catalog: Catalog) -> pl.DataFrame:
    """Return each file's `extension` and the keys of its `stem`, `title` and `heading` (if it differs from the title).

    `is_bundle` marks files such as "Schedules to the Lease". Only their embedded exhibits match labels in other files.
    """
    heading = pl.when(pl.col("heading") != pl.col("title")).then("heading")
    name_and_title = pl.col("name") + pl.col("title").fill_null("")
    return select_in_parallel(
        get_titles(catalog).table.hstack(catalog.names.table),
        "extension",
        stem=name_keys.build_key(name_keys.strip_extension(pl.col("name"))),
        title=name_keys.build_key(pl.col("title")),
        heading=name_keys.build_key(heading),
        is_bundle=name_and_title.str.contains_any(list(PLURAL_LABELS), ascii_case_insensitive=True),
    )


def _get_name_keys_with_rows(catalog: Catalog) -> pl.DataFrame:
    return get_name_keys(catalog).table.with_columns(row=pl.int_range(pl.len(), dtype=ROW_DTYPE))


def _generate_names(files: pl.DataFrame, definitions: pl.DataFrame, digits: pl.Series | None) -> Iterator[pl.DataFrame]:
    """Yield tables of (`row`, `key`, `match_rank`) with all names of `files`.

    If `digits` is not None, document numbers are extracted only from names that contain one of those digit runs.
    """
    key = pl.col("key")
    full_names = pl.concat(
        files.select("row", key=column).drop_nulls()
        for column in (name_keys.strip_ordinal(pl.col("stem")), "title", "heading")
    )
    # Filter first: extraction is many times slower than a word test, and few names contain these words.
    phrases = (
        full_names.filter(select_in_parallel(full_names, name_keys.has_document_noun(key)).to_series())
        .select("row", key=name_keys.extract_phrase(key))
        .drop_nulls()
    )
    labelled_names = full_names.filter(key.str.contains_any(list(LABELS)))
    numbered_names = select_in_parallel(full_names, pl.all(), digits=key.str.extract_all(_DIGITS))
    numbered_names = numbered_names.explode("digits").drop_nulls()
    if digits is not None:
        numbered_names = numbered_names.filter(pl.col("digits").is_in(digits.implode()))
    prefixed_numbers = numbered_names.select("row", key=key.str.extract_all("[a-z]+(?: [0-9]+)+")).explode("key")
    extension = "." + pl.col("extension")
    tables_by_rank = {
        NameMatchRank.FULL: [
            full_names,
            files.select("row", key="stem"),
            files.select("row", key=pl.col("stem") + extension),
        ],
        NameMatchRank.COMPONENT: [
            phrases,
            labelled_names.select("row", key=name_keys.extract_label(key)),
            prefixed_numbers.filter(key.str.contains(_DIGITS)),
            *(numbered_names.select("row", key=key.str.extract(pattern)) for pattern in _DOCUMENT_NUMBER_PATTERNS),
            definitions.filter(kind="own number").select("row", "key"),
        ],
        NameMatchRank.SUFFIX: [
            *(phrases.select("row", key=key.str.extract(f" ([^ ]+(?: [^ ]+){{{count}}})$")) for count in (1, 2, 3)),
            # In body text, nothing marks the start of a file name with spaces, such as `Q3 report.xlsx`.
            files.select("row", key=pl.col("stem").str.split(" ").list.last() + extension),
            definitions.filter("is_bundle", kind="part").select("row", "key"),
        ],
    }
    for rank, tables in tables_by_rank.items():
        yield from (table.with_columns(match_rank=pl.lit(rank.value, pl.Int32)) for table in tables)


def _add_bundle_flag(catalog: Catalog, definitions: pl.DataFrame) -> pl.DataFrame:
    return definitions.with_columns(get_name_keys(catalog).series["is_bundle"].gather(definitions["row"]))


def list_name_keys(catalog: Catalog, catalog_rows: IndexArray, definitions: pl.DataFrame) -> pl.Series:
    """Return the key of every name of the files at `catalog_rows`."""
    is_requested = pl.col("row").is_in(pl.Series(catalog_rows, dtype=ROW_DTYPE).implode())
    definitions = _add_bundle_flag(catalog, definitions.filter(is_requested))
    files = _get_name_keys_with_rows(catalog)[catalog_rows]
    return pl.concat(table["key"] for table in _generate_names(files, definitions, None)).drop_nulls()


def match_names(catalog: Catalog, keys: pl.Series, definitions: pl.DataFrame) -> pl.DataFrame:
    """Return (`key`, `row`, `match_rank`) for each file that matches one of `keys`.

    `definitions` has the `row`, `kind` and `key` of the exhibits and document numbers that files define.
    """
    requested_keys = keys.drop_nulls().unique()
    files = _get_name_keys_with_rows(catalog)
    is_requested = pl.col("key").is_in(requested_keys.implode())
    # Apart from its extension, every name of a file is a substring of one of these three columns.
    files = filter_by_substrings(files, ("stem", "title", "heading"), requested_keys.str.replace(r"\..*", ""))
    digits = requested_keys.str.extract(f"({_DIGITS})").drop_nulls()
    definitions = _add_bundle_flag(catalog, definitions.filter(is_requested))
    names = pl.concat(_generate_names(files, definitions, digits)).filter(is_requested)
    return names.group_by("key", "row").agg(pl.col("match_rank").min())


def filter_by_substrings(table: pl.DataFrame, columns: Sequence[str], substrings: pl.Series) -> pl.DataFrame:
    """Prefilter `table` to the rows in which one of `columns` contains one of `substrings`.

    With more than `_MAX_FILTER_SUBSTRINGS` substrings, all rows are returned.
    """
    if len(substrings) > _MAX_FILTER_SUBSTRINGS:
        return table
    has_substring = pl.any_horizontal(pl.col(*columns).str.contains_any(substrings.to_list()))
    return table.filter(has_substring) if len(substrings) else table.clear()
