"""Writes a production volume atomically: it appears complete, verified and numbered, or not at all."""

import hashlib
import logging
import re
import shutil
import uuid
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from corpuscle.access import audit_log
from corpuscle.discovery.dedupe.exact_duplicates import describe_duplicates, find_primary_rows, get_native_rows
from corpuscle.discovery.inventory import describe_documents
from corpuscle.discovery.matter.documents import MAIL_FORMATS
from corpuscle.discovery.privilege import screening
from corpuscle.discovery.privilege.clawback import find_clawback
from corpuscle.discovery.production import load_file
from corpuscle.discovery.production.numbering import (
    IDENTITY_COLUMNS,
    BatesRegistry,
    assign_control_numbers,
    get_identities,
)
from corpuscle.discovery.production.privilege_log import build_privilege_log
from corpuscle.discovery.results import ProductionReport, ProductionRequest
from corpuscle.discovery.selection import get_author_name, require_admin, select_documents, serialize_filter
from corpuscle.query.context import QueryContext
from corpuscle.query.originals import fetch_original_files
from corpuscle.schemas.errors import BadArgumentsError, BadRequestError, ConflictError
from corpuscle.storage.locations import normalize_location
from corpuscle.tabular.files import write_table
from corpuscle.utils.formatting import format_count

_logger = logging.getLogger(__name__)

PLACEHOLDER_TEXT = "Withheld as privileged."

_ATTACHMENTS_LINE = re.compile(r"^Attachments: .*$", re.MULTILINE)


def produce_volume(context: QueryContext, request: ProductionRequest) -> ProductionReport:
    """Write the next volume and its privilege log to the directory `request.out`."""
    require_admin(context, "make a production")
    if not (request.tag or request.query or "folder" in request.model_fields_set):
        raise BadArgumentsError("select the documents to produce with --tag, --query or --in (--in / selects all)")
    location = normalize_location(request.out)
    if location.startswith("s3://"):
        raise BadRequestError(f"--out must be a local directory, got {location}")
    output_directory = Path(location)
    writer = _VolumeWriter(context, request, output_directory)
    temporary_directory = output_directory / f".draft-{uuid.uuid4().hex[:8]}"
    try:
        return writer.write_volume(temporary_directory)
    except OSError as error:
        raise BadRequestError(f"cannot write to {location}: {error.strerror}; pass a different --out") from error
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


class _VolumeWriter:
    def __init__(self, context: QueryContext, request: ProductionRequest, output_directory: Path) -> None:
        self._context = context
        self._request = request
        self._registry = BatesRegistry(context.store)
        self._fields_by_header = load_file.validate_format(request)
        self._name = request.volume or self._registry.get_next_volume_name()
        self._registry.validate_numbering(self._name, request.prefix, request.start)
        self._volume_directory = output_directory / self._name
        self._log_path = output_directory / f"{self._name}-privilege-log.csv"
        if self._volume_directory.exists():
            raise BadRequestError(f"{self._volume_directory} exists; pass a different --volume or --out")

        selection = select_documents(context, request)
        documents = selection.documents
        self._documents = documents
        self._dedupe = selection.dedupe
        self._notes = selection.notes
        family_mask = documents.expand_to_families(selection.remove_duplicates(selection.mask))
        if not family_mask.any():
            raise BadRequestError("no document matches the filters; test them with `corpuscle documents`")
        self._decisions = screening.load_privilege_decisions(documents)
        self._screening_result = screening.screen_families(documents, self._decisions, family_mask)
        self._clawback = find_clawback(documents, self._decisions)
        rows = documents.sort_by_family(family_mask)
        table = describe_documents(documents, rows, assign_control_numbers(documents))
        table = table.hstack(describe_duplicates(documents, rows, selection.dedupe))
        self._table = self._assign_forms(load_file.add_document_fields(documents, table, request.date_format))

    def _assign_forms(self, table: pl.DataFrame) -> pl.DataFrame:
        """Add each document's `form` and whether its family `is_produced`; drop the families of earlier volumes."""
        is_withheld = pl.col("row").is_in(list(self._screening_result.document_causes))
        is_native_withheld = pl.col("row").is_in(list(self._screening_result.native_causes))
        table = table.with_columns(
            form=pl.when(is_withheld)
            .then(pl.lit("placeholder"))
            .when(is_native_withheld | pl.col("sha256").is_null())
            .then(pl.lit("text"))
            .otherwise(pl.lit("native")),
            WITHHELD=pl.when(is_withheld).then(pl.lit("Privileged")).when(is_native_withheld).then(pl.lit("Native")),
        )
        is_new = pl.Series(~self._find_previously_produced(table))
        has_content = (pl.col("form") != "placeholder").any().over("family")
        table = table.with_columns(has_content=has_content, is_new=is_new)
        table = table.with_columns(pl.col("is_new").any().over("family"))
        if repeated_count := table.filter("has_content", ~pl.col("is_new")).height:
            if not table["is_new"].any() and not (self._clawback and self._clawback.table.height):
                raise BadRequestError(
                    "earlier volumes contain all selected documents; pass --again to produce them under new numbers"
                )
            self._notes.append(
                f"Skipped {format_count(repeated_count, 'document')} already produced in earlier volumes."
            )
        return table.filter("is_new").with_columns(is_produced="has_content")

    def _find_previously_produced(self, table: pl.DataFrame) -> NDArray[np.bool_]:
        """Mark the rows of `table` that an earlier volume contains in the same form, directly or as a duplicate."""
        if self._request.again:
            return np.zeros(table.height, np.bool_)
        primary_rows = find_primary_rows(self._documents, self._documents.is_document, self._dedupe)
        earlier = self._registry.list_produced_documents().join(get_identities(self._context), on=IDENTITY_COLUMNS)
        produced_keys = set(zip(primary_rows[earlier["row"].to_numpy()].tolist(), earlier["form"], strict=True))
        keys = zip(primary_rows[table["row"].to_numpy()].tolist(), table["form"], strict=True)
        return np.array([key in produced_keys for key in keys])

    def write_volume(self, temporary_directory: Path) -> ProductionReport:
        """Build the volume in `temporary_directory`, write the privilege log, then rename the volume to its path."""
        context = self._context
        request = self._request
        produced = self._table.filter("is_produced")
        _logger.info("writing %d documents to volume %s", produced.height, self._name)
        (temporary_directory / self._name).mkdir(parents=True)
        self._fetch_natives(produced.filter(form="native"), temporary_directory)
        # Numbers are reserved only after every native is verified, so that a failed check leaves no gap.
        entries = get_identities(context)[produced["row"]].with_columns(produced["form"])
        numbers = self._registry.reserve_numbers(entries, self._name, request.prefix, request.start, request.digits)
        load_file_path = self._volume_directory / f"{self._name}.dat"
        if produced.height:
            fields = load_file.add_volume_fields(self._documents, produced, numbers, self._name)
            self._write_files(produced, fields, temporary_directory)
            data = load_file.encode_load_file(fields, self._fields_by_header, request)
            (temporary_directory / self._name / load_file_path.name).write_bytes(data)
        if not screening.load_privilege_decisions(self._documents).equals(self._decisions):
            raise ConflictError("privilege tags changed while the volume was being written; rerun the command")
        numbers_by_row = produced.select("row", BEGBATES=numbers)
        selected = self._table.join(numbers_by_row, on="row", how="left", maintain_order="left")
        log = build_privilege_log(
            self._documents, selected, self._screening_result, self._clawback, self._dedupe, request.date_format
        )
        write_table(str(self._log_path), log)
        first_number = numbers[0] if produced.height else None
        last_number = numbers[-1] if produced.height else None
        details = {"volume": self._name, "first": first_number, "last": last_number, "withheld": log.height}
        audit_log.record_event(
            context.store, context.access.user, "produce", [request.folder], **details, **serialize_filter(request)
        )
        if produced.height:
            (temporary_directory / self._name).rename(self._volume_directory)
            self._registry.finish_volume(self._name, numbers, context.snapshot.number, get_author_name(context))
            _logger.info("finished volume %s: %s to %s", self._name, first_number, last_number)
        if text_only_count := produced.filter(pl.col("form") == "text", pl.col("WITHHELD").is_null()).height:
            self._notes.append(
                f"Produced {format_count(text_only_count, 'document')} without a native, because none was read; "
                "see `corpuscle exceptions`."
            )
        if set(log["CAUSE"]) - {screening.TAGGED, screening.CONTAINS_WITHHELD, screening.PURGED}:
            self._notes.append("To release a withheld document that has no privilege tag, tag it not-privileged.")
        return ProductionReport(
            volume=self._name,
            load_file=str(load_file_path) if produced.height else None,
            privilege_log=str(self._log_path),
            first=first_number,
            last=last_number,
            documents=produced.height,
            families=produced["family"].n_unique(),
            natives=produced.filter(form="native").height,
            placeholders=produced.filter(form="placeholder").height,
            withheld=dict(Counter(log["CAUSE"]).most_common()),
            snapshot=context.snapshot.number,
            clawback=self._clawback.list_items() if self._clawback else [],
            notes=self._notes + (self._clawback.build_notes() if self._clawback else []),
        )

    def _fetch_natives(self, table: pl.DataFrame, temporary_directory: Path) -> None:
        """Save each native under its document's catalog row and check its MD5. The fetch checks the SHA-256."""
        native_rows = pl.Series(get_native_rows(self._documents)).gather(table["row"])
        groups = table.group_by(native_row=native_rows).agg("row", pl.first("md5"))
        groups_by_native = {native_row: (rows, md5) for native_row, rows, md5 in groups.iter_rows()}
        for native_row, data in fetch_original_files(self._context, list(groups_by_native)):
            rows, expected_md5 = groups_by_native[native_row]
            if hashlib.md5(data, usedforsecurity=False).hexdigest() != expected_md5:
                path = self._context.catalog.paths.item(native_row)
                raise ConflictError(f"{path} does not match its MD5; run `corpuscle verify`")
            for catalog_row in rows:
                (temporary_directory / str(catalog_row)).write_bytes(data)

    def _write_files(self, produced: pl.DataFrame, fields: pl.DataFrame, temporary_directory: Path) -> None:
        volume_directory = temporary_directory / self._name
        paths = pl.concat([fields["NATIVEPATH"], fields["TEXTPATH"]]).drop_nulls()
        for subdirectory in paths.str.replace("/[^/]*$", "").unique():
            (volume_directory / subdirectory).mkdir(parents=True)
        files = produced.select("row", "form", "format").hstack(fields["NATIVEPATH", "TEXTPATH", "ATTACHBATES"])
        for catalog_row, form, format, native_path, text_path, attachment_numbers in files.iter_rows():
            if native_path:
                (temporary_directory / str(catalog_row)).rename(volume_directory / native_path)
            text = PLACEHOLDER_TEXT if form == "placeholder" else self._documents.read_text(catalog_row)
            # A withheld attachment's name can disclose its content, so Bates numbers replace the names.
            if catalog_row in self._screening_result.native_causes and format in (*MAIL_FORMATS, "record"):
                text = _ATTACHMENTS_LINE.sub(f"Attachments: {attachment_numbers or ''}", text, count=1)
            (volume_directory / text_path).write_text(text, encoding="utf-8", newline="\r\n")
