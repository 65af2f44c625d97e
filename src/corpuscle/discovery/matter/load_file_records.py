"""Links the records of received load files to the natives, text files and images that they reference."""

import polars as pl

from corpuscle.query.catalog.catalog import DIRECTORY
from corpuscle.query.context import QueryContext
from corpuscle.schemas.status import Status

_TEXT_FIELDS = ("id", "parent", "group", "native", "text", "md5", "custodian", "date")
_RECORD_DTYPE = pl.Struct(
    {"record": pl.Struct({**dict.fromkeys(_TEXT_FIELDS, pl.String), "images": pl.List(pl.String)})}
)
_MAX_ANCESTOR_LEVELS = 3  # a load file is next to its volume, in it, or in its DATA directory


def get_document_column(context: QueryContext, name: str) -> pl.Series:
    """Return the column `name` of the documents table, indexed by catalog row."""
    columns = [segment.metadata_columns.series[name] for segment in context.segments] or [
        pl.Series(name, dtype=pl.String)
    ]
    return pl.concat(columns).gather(context.catalog.files["document"].replace(-1, None))


def get_records(context: QueryContext) -> pl.DataFrame:
    """Return each record's `row`, the path of its `load_file`, and its fields."""

    def build_table() -> pl.DataFrame:
        files = context.catalog.document_metadata.with_columns(context.catalog.paths).with_row_index("row")
        fields = pl.col("metadata").str.json_decode(_RECORD_DTYPE).struct.field("record").struct.unnest()
        return files.filter(format="record").select(pl.col("row").cast(pl.Int64), fields, load_file=DIRECTORY)

    return context.catalog.get_derived_table("records", build_table).table


def get_referenced_files(context: QueryContext) -> pl.DataFrame:
    """Return one row per file reference: the record's `row`, the `role`, the `raw_path`, and the `file`'s row."""
    return context.catalog.get_derived_table("record-references", lambda: _resolve_references(context)).table


def _resolve_references(context: QueryContext) -> pl.DataFrame:
    records = get_records(context).with_columns(pl.concat_list("native"), pl.concat_list("text"), image="images")
    references = records.unpivot(["native", "text", "image"], index=["row", "load_file"], variable_name="role")
    references = references.explode("value").drop_nulls("value").rename({"value": "raw_path"}).with_row_index("entry")
    if references.is_empty():
        return references.select("row", "role", "raw_path", file=pl.lit(None, pl.Int64))
    # These are Windows paths: case-insensitive, and possibly absolute or prefixed with the volume's former name.
    normalized = pl.col("raw_path").str.to_lowercase().str.replace_all(r"[\\/]+", "/").str.replace(r"^(\.{1,2}/)+", "")
    files = context.catalog.files.select(key=pl.col("path").str.to_lowercase(), file=pl.int_range(pl.len()))
    mounts = [mount for mount in context.catalog.mounts if mount != "/"]
    matches = []
    unresolved = references.with_columns(suffix=normalized, is_absolute=normalized.str.contains(r"^(/|[a-z]:)"))
    while unresolved.height:
        candidates = unresolved.with_columns(path="load_file")
        for _ in range(_MAX_ANCESTOR_LEVELS):
            candidates = candidates.filter(~pl.col("path").is_in(mounts)).with_columns(DIRECTORY)
            key = pl.col("path").str.to_lowercase().str.strip_suffix("/") + "/" + pl.col("suffix")
            matches.append(candidates.select("entry", key=key).join(files, on="key").select("entry", "file"))
        # Retry without the first component: once for a relative path, repeatedly for an absolute one.
        is_first_pass = len(matches) == _MAX_ANCESTOR_LEVELS
        unresolved = unresolved.join(pl.concat(matches), on="entry", how="anti")
        unresolved = unresolved.filter(pl.col("suffix").str.contains("/.*/"), pl.col("is_absolute") | is_first_pass)
        unresolved = unresolved.with_columns(pl.col("suffix").str.replace("^[^/]*/", ""))
    first_matches = pl.concat(matches).unique("entry", keep="first")
    references = references.join(first_matches, on="entry", how="left")
    return references.sort("row", "entry").select("row", "role", "raw_path", "file")


def match_image_records(context: QueryContext) -> pl.DataFrame:
    """Pair each OPT record's `row` with the `dat_row` of the DAT record that has its number in the same source."""
    records = get_records(context).with_columns(source=pl.col("load_file").str.extract("^/([^/]*)"))
    dat_records = records.filter(pl.col("images").is_null()).select("source", "id", dat_row="row")
    return records.drop_nulls("images").join(dat_records, on=["source", "id"]).select("row", "dat_row")


def find_record_parents(context: QueryContext) -> pl.DataFrame:
    """Return each attachment's `row` and `parent` row, by its parent's number or else by its family's number."""
    records = get_records(context)
    numbers = records.select("load_file", "row", number="id").unique(["load_file", "number"], keep="first")
    for field in ("parent", "group"):
        targets = numbers.rename({"number": field, "row": f"by_{field}"})
        records = records.join(targets, on=["load_file", field], how="left", maintain_order="left")
    first_in_group = pl.when(pl.col("group").is_not_null()).then(pl.col("row").min().over("load_file", "group"))
    parents = records.select("row", parent=pl.coalesce("by_parent", "by_group", first_in_group))
    return parents.filter(pl.col("parent") != pl.col("row"))


def find_file_exceptions(context: QueryContext) -> pl.DataFrame:
    """Return an exception for each referenced file that is missing or does not match its record's MD5."""
    references = get_referenced_files(context)
    expected_hashes = get_records(context).select("row", expected_md5=pl.col("md5").str.to_lowercase())
    references = references.join(expected_hashes, on="row")
    actual_md5 = (
        get_document_column(context, "md5").gather(references["file"]) if references.height else pl.lit(None, pl.String)
    )
    is_missing = pl.col("file").is_null()
    is_checkable = (pl.col("role") == "native") & pl.col("expected_md5").str.contains("^[0-9a-f]{32}$")
    is_mismatch = is_checkable & (pl.col("expected_md5") != pl.col("actual_md5"))
    exceptions = references.with_columns(actual_md5=actual_md5).filter(is_missing | is_mismatch)
    return exceptions.sort("row", "role", "raw_path").select(
        "row",
        path=pl.lit(context.catalog.paths).gather("row"),
        status=pl.lit(Status.PARTIAL.value),
        reason=pl.when(is_missing)
        .then(pl.format("missing {} file: {}", "role", "raw_path"))
        .otherwise(pl.format("the native's MD5 is {}, not the {} stated", "actual_md5", "expected_md5")),
    )
