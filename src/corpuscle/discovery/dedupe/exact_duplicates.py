"""Finds exact duplicates by family. Mail is compared by its fields, because each mailbox stores different bytes."""

import hashlib
import json

import numpy as np
import polars as pl

from corpuscle.discovery.matter.documents import MAIL_FORMATS, MatterDocuments, RowIndices, RowMask, select_header
from corpuscle.discovery.results import Dedupe
from corpuscle.schemas.status import READABLE

REPLY_PREFIX_PATTERN = r"(?i)^(?:\s*(?:(?:re|fwd?|aw|wg|sv|vs|tr|rv|antw)(?:\[\d+\])?\s*:|\[ext(?:ernal)?\]))+"
# The subject without reply prefixes, case and whitespace, which is equal for all mails of a thread.
THREAD_SUBJECT = (
    select_header("subject")
    .fill_null("")
    .str.replace(REPLY_PREFIX_PATTERN, "")
    .str.to_lowercase()
    .str.replace_all(r"\s", "")
)

_NAME_BEFORE_ADDRESS = r'(?:"[^"]*"|[^,;<>"@]*)\s*<([^<>]*)>'


def select_participants(*header_names: str) -> pl.Expr:
    """Select the sorted, distinct addresses in `header_names`. A participant without an address is listed by name."""
    text = pl.concat_str(map(select_header, header_names), separator=",", ignore_nulls=True).str.to_lowercase()
    addresses = text.str.replace_all(_NAME_BEFORE_ADDRESS, " $1").str.replace_all(r"[\s\"']", "")
    return addresses.str.extract_all("[^,;]+").list.unique().list.sort()


SENDER = select_participants("from").list.first()


def match_mail_keys(known: pl.DataFrame, candidates: pl.DataFrame) -> RowMask:
    """Mark the `candidates` that have the Message-ID, or the sender, time and subject, of a `known` mail.

    Fingerprints miss such copies: only the sender's copy has the Bcc, a gateway may add a banner, and a message can be
    edited.
    """
    subject = select_header("subject").fill_null("").str.replace_all(r"\s", "")
    keys = {
        "sent": pl.concat_str(SENDER, pl.col("created").cast(pl.String), subject),
        "message_id": select_header("message-id").str.strip_chars("<> ").replace("", None),
    }
    is_match = np.zeros(candidates.height, np.bool_)
    known = known.select(**keys)
    if known.height:
        for key in candidates.select(**keys):
            is_match |= key.is_in(known[key.name].drop_nulls().implode()).fill_null(False).to_numpy()
    return is_match


def get_mail_body(mail_text: str) -> str:
    """Return `mail_text` without its header block."""
    return mail_text.partition("\n\n")[2]


def get_native_rows(documents: MatterDocuments) -> RowIndices:
    """Map each catalog row to the row of the file with its bytes. The two differ only for a load file's record."""
    native_rows = np.arange(len(documents.is_document))
    native_parts = documents.parts.table.filter(role="native")
    native_rows[native_parts["row"].to_numpy()] = native_parts["file"].to_numpy()
    return native_rows


def compute_fingerprints(documents: MatterDocuments, rows: RowIndices) -> pl.Series:
    """Return a fingerprint for each of `rows`, equal for documents that are identical apart from attachments."""
    context = documents.context
    native_rows = get_native_rows(documents)[rows]
    files = context.catalog.files.select("status", "content_id", "file_id", "document")[native_rows]
    files = files.hstack(context.catalog.document_metadata[native_rows]).with_row_index("index")
    mails = files.filter(pl.col("format").is_in(MAIL_FORMATS), pl.col("status").is_in(READABLE)).select(
        "index",
        "document",
        *(select_participants(name).alias(name) for name in ("from", "to", "cc", "bcc")),
        subject=select_header("subject").str.replace_all(r"\s", ""),
        date=pl.coalesce(pl.col("created").cast(pl.String), select_header("date")),
    )
    digests = []
    for _, document_index, *fields in mails.iter_rows():
        body = "".join(get_mail_body(context.read_document_text(document_index)).split())
        digests.append(hashlib.sha256(json.dumps([*fields, body]).encode()).hexdigest())
    fingerprints = files["content_id"].fill_null(files["file_id"]).alias("fingerprint")
    return fingerprints.scatter(mails["index"], pl.Series(digests, dtype=pl.String))


def get_all_fingerprints(documents: MatterDocuments) -> pl.Series:
    """Return the fingerprint of every catalog row, from the disk cache."""

    def build_table() -> pl.DataFrame:
        return compute_fingerprints(documents, np.arange(len(documents.is_document))).to_frame()

    table = documents.context.catalog.get_derived_table(f"matter-fingerprints-{documents.cache_key}", build_table)
    return table.series["fingerprint"]


def _get_equivalence_classes(documents: MatterDocuments, dedupe: Dedupe) -> RowIndices:
    """Map each catalog row to one row that represents the corresponding document of all equal families."""

    def build_table() -> pl.DataFrame:
        rows = np.flatnonzero(documents.is_document)
        classes = np.arange(len(documents.is_document))
        ranks = get_all_fingerprints(documents).gather(rows).rank("dense").cast(pl.Int64)
        table = documents.table[rows].select("family", "custodian", row=rows, fingerprint=ranks)
        is_head = pl.col("row") == pl.col("family")
        fingerprint = pl.col("fingerprint")
        # The lowest bit distinguishes a family's head from an equal attachment.
        table = table.with_columns(fingerprint=2 * fingerprint + is_head).sort("family", "row")
        families = table.group_by("family").agg(family_fingerprint=fingerprint.sort().cast(pl.String).str.join(" "))
        table = table.join(families, on="family", maintain_order="left")
        table = table.with_columns(occurrence=pl.int_range(pl.len()).over("family", "fingerprint"))
        keys = ["family_fingerprint", "fingerprint", "occurrence"]
        if dedupe == "custodian":
            keys.append("custodian")
        classes[table["row"].to_numpy()] = table.select(pl.col("row").first().over(keys)).to_series().to_numpy()
        return pl.DataFrame({"class": classes})

    return documents.context.catalog.get_derived_table(f"duplicates-{dedupe}-{documents.cache_key}", build_table)[
        "class"
    ]


def find_primary_rows(documents: MatterDocuments, mask: RowMask, dedupe: Dedupe) -> RowIndices:
    """Map each catalog row to the corresponding document in the first equal family among the families of `mask`."""
    primary_rows = np.arange(len(mask))
    if dedupe == "none":
        return primary_rows
    rows = np.flatnonzero(documents.expand_to_families(mask))
    rows = rows[documents.family_rows[rows].argsort(kind="stable")]
    classes = _get_equivalence_classes(documents, dedupe)[rows]
    _, first_indices, class_indices = np.unique(classes, return_index=True, return_inverse=True)
    primary_rows[rows] = rows[first_indices][class_indices]
    return primary_rows


def describe_duplicates(documents: MatterDocuments, rows: RowIndices, dedupe: Dedupe) -> pl.DataFrame:
    """Return `all_custodians` and `all_paths` for each of `rows`, from its duplicates in the whole matter."""
    primary_rows = find_primary_rows(documents, documents.is_document, dedupe)
    duplicate_rows = np.flatnonzero(documents.build_mask(primary_rows[rows])[primary_rows] & documents.is_document)
    duplicates = pl.DataFrame([documents.context.catalog.paths, documents.table["custodian"]])[duplicate_rows]
    groups = duplicates.group_by(primary=pl.Series(primary_rows[duplicate_rows])).agg(
        all_custodians=pl.col("custodian").drop_nulls().unique().sort(), all_paths=pl.col("path").sort()
    )
    table = pl.DataFrame({"primary": primary_rows[rows]})
    return table.join(groups, on="primary", maintain_order="left").drop("primary")
