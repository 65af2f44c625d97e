"""Determines which stored contents need no parsing, and lists the members of containers."""

from collections.abc import Iterable

import polars as pl

from corpuscle.parsing.failures import HAS_TRANSIENT_FAILURE
from corpuscle.parsing.passwords import get_password_list_version, read_passwords
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.settings import Settings
from corpuscle.schemas.status import Status
from corpuscle.schemas.tables import DOCUMENTS, FILES

PARSE_STATUS_SCHEMA = pl.Schema(
    {name: DOCUMENTS[name] for name in ("content_id", "status", "reason", "parser", "members")}
)

_PARSER_VERSION = "4"
_MAX_NESTING_LEVELS = 51  # above any max_nesting: only an archive that contains itself is deeper
_ALWAYS_ALLOWED_MEMBERS = 10_000


def check_parsers(settings: Settings) -> None:
    """Raise an error before a run starts if a file, program or model that `settings` need is missing."""
    read_passwords(settings.password_file)
    if settings.ocr == "tesseract":
        from corpuscle.parsing.ocr import tesseract_engine

        tesseract_engine.check_languages(settings.ocr_languages)
    elif settings.ocr_languages and settings.ocr == "rapidocr":
        raise BadRequestError("ocr_languages applies only to Tesseract; set ocr to tesseract, or unset ocr_languages")
    if settings.pdf_mode != "fast":
        from corpuscle.parsing.formats.pdf.docling_layout import require_weights_directory

        require_weights_directory(settings)


def format_parser_config(settings: Settings) -> str:
    """Return a string that changes whenever a stored content might parse differently."""
    return (
        f"version={_PARSER_VERSION} pdf={settings.pdf_mode} ocr={settings.ocr}:{settings.ocr_languages or ''} "
        f"limits={settings.max_file_bytes}:{settings.max_nesting}:{settings.max_expansion} "
        f"code_page={settings.code_page or ''} date_order={settings.date_order or ''} "
        f"passwords={get_password_list_version(settings.password_file)}"
    )


def select_config_terms(parser_config: str, names: Iterable[str]) -> str:
    """Return the terms of `parser_config` to store with a document: the version, and the `names` that affected it."""
    return " ".join(term for term in parser_config.split() if term.partition("=")[0] in ("version", *names))


def find_reusable_ids(parse_statuses: pl.DataFrame, settings: Settings) -> pl.Series:
    """Return the ids of the stored contents that need no reparsing under `settings`, nor do any of their members."""
    latest = parse_statuses.unique("content_id", keep="last")
    terms = set(format_parser_config(settings).split())
    current_configs = [config for config in latest["parser"].drop_nulls().unique() if terms.issuperset(config.split())]
    valid_statuses = latest.filter(
        pl.col("parser").is_in(current_configs), pl.col("status") != Status.FAILED.value, ~HAS_TRANSIENT_FAILURE
    )
    memberships = (
        valid_statuses.filter(pl.col("members").list.len() > 0).select("content_id", member="members").explode("member")
    )
    memberships = memberships.with_columns(pl.col("member").struct.field("content_id").alias("member")).drop_nulls(
        "member"
    )
    ids = valid_statuses.select("content_id")
    # Remove containers with a member that is not reusable, one nesting level per iteration.
    while memberships.height:
        invalid_containers = memberships.join(ids, left_on="member", right_on="content_id", how="anti")
        if invalid_containers.is_empty():
            break
        ids = ids.join(invalid_containers, on="content_id", how="anti")
        memberships = memberships.join(invalid_containers, on="content_id", how="anti")
    return ids["content_id"]


def join_parse_statuses(rows: pl.DataFrame, parse_statuses: pl.DataFrame) -> pl.DataFrame:
    """Set the status and reason of each row that has a content id from that document's row in `parse_statuses`."""
    latest = parse_statuses.unique("content_id", keep="last").select(
        "content_id", parse_status="status", parse_reason="reason"
    )
    is_missing = pl.col("content_id").is_not_null() & pl.col("parse_status").is_null()
    return (
        rows.join(latest, on="content_id", how="left", maintain_order="left")
        .with_columns(
            content_id=pl.when(~is_missing).then("content_id"),
            status=pl.coalesce("status", "parse_status", pl.lit(Status.FAILED.value)),
            reason=pl.when(is_missing)
            .then(pl.lit("a copy of it could not be read"))
            .otherwise(pl.coalesce("reason", "parse_reason")),
        )
        .drop("parse_status", "parse_reason")
    )


def build_member_rows(objects: pl.DataFrame, parse_statuses: pl.DataFrame) -> pl.DataFrame:
    """Return the FILES rows of all members of the source `objects`, at any depth."""
    containers = parse_statuses.unique("content_id", keep="last").filter(pl.col("members").list.len() > 0)
    levels = [FILES.to_frame()]
    level = objects.with_columns(root="path")
    # Nested archives with many copies of one archive per level are cheap to parse but have exponentially many rows.
    member_limits = objects.select(root="path", max_members=pl.max_horizontal("size", _ALWAYS_ALLOWED_MEMBERS))
    while (level := level.join(containers.select("content_id", "members"), on="content_id")).height:
        is_over_limit = pl.col("members").list.len().cast(pl.Int64).sum().over("root") > pl.col("max_members")
        is_over_limit = (is_over_limit & (len(levels) > 1)) | (len(levels) > _MAX_NESTING_LEVELS)
        level = level.join(member_limits, on="root").with_columns(is_over_limit=is_over_limit)
        if (oversized := level.filter("is_over_limit")).height:
            rejected_rows = oversized.with_columns(
                status=pl.lit(Status.TOO_LARGE.value), reason=pl.lit("holds archives without end")
            )
            levels[-1] = levels[-1].update(rejected_rows.select("path", "status", "reason"), on="path")
        level = level.filter(~pl.col("is_over_limit")).select("root", "file_id", "version", "stale", "members", "path")
        level = (
            level.explode("members", empty_as_null=False)
            .unnest("members")
            .with_columns(
                path=pl.col("path") + "/" + pl.col("name"),
                parent=pl.concat_str("path", "within", separator="/", ignore_nulls=True),
                file_id=pl.col("file_id") + "/" + pl.col("name"),  # so it survives the container's rename
                key=pl.lit(None, pl.Binary),
            )
        )
        level = join_parse_statuses(level, parse_statuses).select(FILES.names())
        levels.append(level)
    return pl.concat(levels)
