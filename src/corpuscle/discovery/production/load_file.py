"""Computes a production's fields and encodes its Concordance load file."""

from collections.abc import Sequence

import polars as pl

from corpuscle.discovery.dedupe.exact_duplicates import get_native_rows
from corpuscle.discovery.matter.documents import MAIL_FORMATS, MatterDocuments, select_header
from corpuscle.discovery.results import ProductionRequest
from corpuscle.query.catalog.catalog import NAME
from corpuscle.schemas.errors import BadArgumentsError, summarize_error

# These disclose only a document's position in the volume, so a placeholder has them too.
_VOLUME_FIELDS = ("BEGBATES", "ENDBATES", "BEGATTACH", "ENDATTACH", "PARENTBATES", "ATTACHBATES", "VOLUME")
_DOCUMENT_FIELDS = (
    *("CUSTODIAN", "ALLCUSTODIANS", "FROM", "TO", "CC", "BCC", "SUBJECT", "DATESENT", "TIMESENT", "TIMEZONE"),
    *("MESSAGEID", "AUTHOR", "TITLE", "DATECREATED", "DATEMODIFIED", "FILENAME", "FILEEXT", "FILESIZE"),
    *("ORIGINALPATH", "ALLPATHS", "SHA256HASH", "MD5HASH"),
)
FIELDS = (*_VOLUME_FIELDS, "CONTROLNUMBER", "WITHHELD", *_DOCUMENT_FIELDS, "NATIVEPATH", "TEXTPATH")

_FILES_PER_DIRECTORY = 1000
_ASCII_REPLACEMENTS = {"®": "(R)"}


def validate_format(request: ProductionRequest) -> dict[str, str]:
    """Validate the load file options and map each header to its field. Call it before reserving Bates numbers."""
    delimiters = (request.separator, request.quote, request.newline)
    if len(set(delimiters)) < len(delimiters):
        raise BadArgumentsError(f"separator, quote and newline must differ, got {', '.join(map(repr, delimiters))}")
    try:
        pl.Series([0], dtype=pl.Datetime("us", "UTC")).dt.strftime(request.date_format)
    except pl.exceptions.PolarsError as error:
        raise BadArgumentsError(f"invalid date format {request.date_format!r}: {summarize_error(error)}") from error
    entries: Sequence[str] = request.fields.split(",") if isinstance(request.fields, str) else request.fields or FIELDS
    fields_by_header: dict[str, str] = {}
    for raw_field, _, raw_header in (entry.partition("=") for entry in entries if entry.strip()):
        field = raw_field.strip().upper()
        header = raw_header.strip() or field
        if field not in FIELDS:
            raise BadArgumentsError(f"there is no field {field}; choose from {', '.join(FIELDS)}")
        if fields_by_header.setdefault(header, field) != field:
            raise BadArgumentsError(f"two fields have the header {header}; rename one")
    if "BEGBATES" not in fields_by_header.values():
        raise BadArgumentsError("a load file requires BEGBATES; add it to --fields")
    return fields_by_header


def add_document_fields(documents: MatterDocuments, table: pl.DataFrame, date_format: str) -> pl.DataFrame:
    """Add the per-document fields to `table`, the result of `describe_documents` and `describe_duplicates`."""
    catalog = documents.context.catalog
    timezone = documents.matter.timezone
    rows = table["row"].to_numpy()
    files = catalog.files.select("size", "modified", name=NAME)[get_native_rows(documents)[rows]]
    table = table.hstack(catalog.document_metadata[rows]).hstack(files)
    is_mail = pl.col("format").is_in(MAIL_FORMATS).fill_null(False) | select_header("from").is_not_null()
    is_record = pl.col("format") == "record"
    created = pl.when(is_record).then("date").otherwise(pl.col("created").dt.convert_time_zone(timezone))
    modified = pl.col("modified").dt.convert_time_zone(timezone)
    extension = pl.col("name").str.extract(r".\.([A-Za-z0-9]{1,10})$").str.to_lowercase()
    return table.with_columns(
        CONTROLNUMBER="control_number",
        CUSTODIAN="custodian",
        ALLCUSTODIANS=pl.col("all_custodians").list.join("; "),
        **{name.upper(): pl.when(is_mail).then(select_header(name)) for name in ("from", "to", "cc", "bcc", "subject")},
        DATESENT=pl.when(is_mail).then(pl.col("date").dt.strftime(date_format)),
        TIMESENT=pl.when(is_mail).then(pl.col("date").dt.strftime("%H:%M:%S")),
        TIMEZONE=pl.lit(timezone),
        MESSAGEID=select_header("message-id"),
        AUTHOR=pl.when(~is_mail).then("author"),
        TITLE=pl.when(~is_mail).then("title"),
        DATECREATED=pl.when(~is_mail).then(created.dt.strftime(date_format)),
        DATEMODIFIED=pl.when(~is_mail).then(modified.dt.strftime(date_format)),
        FILENAME=pl.coalesce(pl.when(is_record).then(select_header("name")), "name"),
        FILEEXT=pl.coalesce(extension, pl.when(pl.col("format").is_in(MAIL_FORMATS)).then("format")),
        FILESIZE=pl.col("size").cast(pl.String),
        ORIGINALPATH="path",
        ALLPATHS=pl.col("all_paths").list.join("; "),
        SHA256HASH="sha256",
        MD5HASH="md5",
    )


def add_volume_fields(
    documents: MatterDocuments, table: pl.DataFrame, bates_numbers: pl.Series, volume_name: str
) -> pl.DataFrame:
    """Add the volume's fields to `table`, which is in production order, and return only the columns in `FIELDS`."""
    number = pl.col("BEGBATES")
    form = pl.col("form")
    table = table.with_columns(BEGBATES=bates_numbers, parent_row=documents.columns["parent"][table["row"].to_numpy()])
    parents = table.select(parent_row="row", PARENTBATES=number)
    children = table.group_by(row="parent_row").agg(ATTACHBATES=number.str.join("; "))
    table = table.join(parents, on="parent_row", how="left", maintain_order="left")
    table = table.join(children, on="row", how="left", maintain_order="left")
    directory = (pl.int_range(pl.len()) // _FILES_PER_DIRECTORY + 1).cast(pl.String).str.zfill(4)
    table = table.with_columns(
        ENDBATES=number,
        BEGATTACH=number.first().over("family"),
        ENDATTACH=number.last().over("family"),
        VOLUME=pl.lit(volume_name),
        NATIVEPATH=pl.when(form == "native").then(
            pl.format("NATIVES/{}/{}.{}", directory, number, pl.col("FILEEXT").fill_null("bin"))
        ),
        TEXTPATH=pl.format("TEXT/{}/{}.txt", directory, number),
    )
    # An attachment's path contains its parent's name, which may be withheld.
    has_hidden_path = (form == "placeholder").any().over("family") & pl.col("PARENTBATES").is_not_null()
    table = table.with_columns(pl.when(~has_hidden_path).then(name) for name in ("ORIGINALPATH", "ALLPATHS"))
    return table.with_columns(pl.when(form != "placeholder").then(name) for name in _DOCUMENT_FIELDS).select(FIELDS)


def encode_load_file(fields: pl.DataFrame, fields_by_header: dict[str, str], request: ProductionRequest) -> bytes:
    """Encode `fields`. Quotes are doubled and other delimiters replaced, so that no value ends its field or row."""
    quote = request.quote
    newline = request.newline
    paths = pl.col("NATIVEPATH", "TEXTPATH").str.replace_all("/", request.path_separator, literal=True)
    columns = {str(index): pl.col(field) for index, field in enumerate(fields_by_header.values())}
    table = fields.with_columns(paths).select(**columns)
    table = pl.concat([pl.DataFrame([list(fields_by_header)], table.schema, orient="row"), table])
    replacements = {newline: _ASCII_REPLACEMENTS.get(newline, " "), quote: quote * 2, "\r\n": newline}
    replacements |= dict.fromkeys("\r\n\x0b\x0c\x1c\x1d\x1e\x85\u2028\u2029", newline)
    replacements |= dict.fromkeys(sorted({"\0", "\x14", "\x1a"} - {quote, newline}), " ")
    cells = quote + pl.all().fill_null("").str.replace_many(replacements, leftmost=True) + quote
    lines = table.select(pl.concat_str(cells, separator=request.separator)).to_series()
    return "".join(f"{line}\r\n" for line in lines).encode(request.encoding)
