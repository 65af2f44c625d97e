"""Builds the privilege log. It omits subjects and titles, which may themselves be privileged."""

import numpy as np
import polars as pl

from corpuscle.discovery.dedupe.exact_duplicates import find_primary_rows
from corpuscle.discovery.inventory import describe_documents
from corpuscle.discovery.matter.documents import MatterDocuments
from corpuscle.discovery.privilege import screening
from corpuscle.discovery.privilege.clawback import Clawback
from corpuscle.discovery.production import load_file
from corpuscle.discovery.production.numbering import (
    IDENTITY_COLUMNS,
    BatesRegistry,
    find_control_numbers,
    get_identities,
)
from corpuscle.discovery.results import Dedupe

_DOCUMENT_FIELDS = ("CONTROLNUMBER", "CUSTODIAN", "FROM", "TO", "CC", "BCC", "AUTHOR", "FILEEXT", "ALLPATHS")


def build_privilege_log(
    documents: MatterDocuments,
    selected: pl.DataFrame,
    screening_result: screening.ScreeningResult,
    clawback: Clawback | None,
    dedupe: Dedupe,
    date_format: str,
) -> pl.DataFrame:
    """List what is withheld from `selected`, then the other documents of earlier volumes that would be withheld now.

    `selected` has the document fields of this run, with `WITHHELD` and the `BEGBATES` in this volume, if any.
    """
    row = pl.col("row")
    causes = screening_result.document_causes | screening_result.native_causes
    log = selected.drop_nulls("WITHHELD").with_columns(
        withheld=pl.col("WITHHELD").replace({"Privileged": screening.IN_FULL, "Native": screening.NATIVE_ONLY}),
        cause=row.replace_strict(causes, default=None, return_dtype=pl.String),
        basis=row.replace_strict(screening_result.bases, default=None, return_dtype=pl.String),
        produced_as=pl.lit(None, pl.List(pl.String)),
    )
    if clawback is not None and clawback.table.height:
        # Duplicates that `dedupe` removes share one entry. A restored document has no duplicate.
        keys = np.arange(len(clawback.documents.is_document))
        keys[: len(documents.is_document)] = find_primary_rows(documents, documents.is_document, dedupe)
        key = pl.lit(pl.Series(keys)).gather(row).alias("key")
        entries = clawback.table.group_by(key, maintain_order=True).agg(
            pl.col("row", *IDENTITY_COLUMNS, "path", "withheld", "cause", "basis").first(), produced_as="bates"
        )
        log = log.drop("produced_as").with_columns(key)
        log = log.join(entries.select("key", "produced_as"), on="key", how="left", maintain_order="left")
        unlogged_entries = entries.join(log, on="key", how="anti", maintain_order="left")
        if unlogged_entries.height:
            log = pl.concat([log, _describe_entries(clawback.documents, unlogged_entries, date_format)], how="diagonal")
    placeholders = BatesRegistry(documents.context.store).list_produced_documents().filter(form="placeholder")
    placeholders = placeholders.join(get_identities(documents.context), on=IDENTITY_COLUMNS)
    placeholders = placeholders.sort("number").unique("row", keep="last")
    return log.join(placeholders.select("row", "bates"), on="row", how="left", maintain_order="left").select(
        pl.coalesce("BEGBATES", pl.col("produced_as").list.first(), "bates"),
        *_DOCUMENT_FIELDS,
        FAMILY="family",
        DATE=pl.col("date").dt.strftime(date_format),
        WITHHELD="withheld",
        CAUSE="cause",
        BASIS="basis",
        PRODUCEDAS=pl.col("produced_as").list.join("; "),
    )


def _describe_entries(documents: MatterDocuments, entries: pl.DataFrame, date_format: str) -> pl.DataFrame:
    """Add the log's fields to clawback entries. A deleted file has no path, custodian or family."""
    context = documents.context
    control_numbers = find_control_numbers(context.store, get_identities(context))
    table = describe_documents(documents, entries["row"].to_numpy(), control_numbers)
    table = table.with_columns(entries["path"], control_number=find_control_numbers(context.store, entries))
    table = table.with_columns(custodian=pl.when(pl.col("path").is_not_null()).then("custodian"))
    table = table.with_columns(all_custodians=pl.concat_list("custodian"), all_paths=pl.concat_list("path"))
    fields = load_file.add_document_fields(documents, table, date_format)
    fields = fields.select("row", *_DOCUMENT_FIELDS, "family", "date")
    return fields.hstack(entries.select("withheld", "cause", "basis", "produced_as"))
