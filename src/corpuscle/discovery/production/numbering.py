"""Assigns control numbers and Bates numbers. Each number is assigned once, even under concurrent requests."""

from datetime import UTC, datetime

import polars as pl

from corpuscle.discovery.append_only_table import AppendOnlyTable
from corpuscle.discovery.matter.documents import MatterDocuments
from corpuscle.discovery.results import VolumeSummary
from corpuscle.query.context import QueryContext
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.tables import TIME
from corpuscle.storage.object_store import ObjectStore

IDENTITY_COLUMNS = ["file_id", "content_id"]

_CONTROL_SCHEMA = pl.Schema({**dict.fromkeys(IDENTITY_COLUMNS, pl.String()), "number": pl.Int64()})
_BATES_SCHEMA = pl.Schema({**_CONTROL_SCHEMA, **dict.fromkeys(("prefix", "bates", "volume", "form"), pl.String())})
_VOLUMES_SCHEMA = pl.Schema(
    dict.fromkeys(("volume", "first", "last", "by"), pl.String())
    | {"documents": pl.Int64(), "snapshot": pl.Int64(), "time": TIME}
)


def get_identities(context: QueryContext) -> pl.DataFrame:
    """Return each catalog `row` with its `IDENTITY_COLUMNS`, the key of numbers and tags."""
    return context.catalog.files.select("file_id", pl.col("content_id").fill_null(""), row=pl.int_range(pl.len()))


def assign_control_numbers(documents: MatterDocuments) -> pl.Series:
    """Number the documents that have no control number, in family order, and return all numbers by catalog row."""
    store = documents.context.store
    identities = get_identities(documents.context)

    def number_new_documents(assigned: pl.DataFrame) -> pl.DataFrame:
        unnumbered_rows = identities.join(assigned, on=IDENTITY_COLUMNS, how="anti")["row"].to_numpy()
        rows = documents.sort_by_family(documents.build_mask(unnumbered_rows) & documents.is_document)
        return identities[rows].with_columns(number=pl.int_range(pl.len()) + assigned.height + 1)

    AppendOnlyTable(store, "control", _CONTROL_SCHEMA).append_rows(number_new_documents)
    return find_control_numbers(store, identities)


def find_control_numbers(store: ObjectStore, entries: pl.DataFrame) -> pl.Series:
    """Return the control number of each identity in `entries`, or null. No number is assigned."""
    assigned = AppendOnlyTable(store, "control", _CONTROL_SCHEMA).read_rows()
    table = entries.select(IDENTITY_COLUMNS).join(assigned, on=IDENTITY_COLUMNS, how="left", maintain_order="left")
    return "DOC" + table["number"].cast(pl.String).str.zfill(8)


class BatesRegistry:
    """The stored Bates numbers and finished volumes of a matter."""

    def __init__(self, store: ObjectStore) -> None:
        self._numbers = AppendOnlyTable(store, "bates", _BATES_SCHEMA)
        self._volumes = AppendOnlyTable(store, "volumes", _VOLUMES_SCHEMA)

    def list_volumes(self) -> list[VolumeSummary]:
        """Return the finished volumes, oldest first."""
        return [VolumeSummary(**row) for row in self._volumes.read_rows().iter_rows(named=True)]

    def list_produced_documents(self) -> pl.DataFrame:
        """Return the numbers of the finished volumes, each with the `form` in which its document was produced."""
        return self._numbers.read_rows().join(self._volumes.read_rows(), on="volume", how="semi")

    def get_next_volume_name(self) -> str:
        """Return the first unused name among VOL001, VOL002 and so on."""
        used_names = set(self._numbers.read_rows()["volume"].unique().str.to_uppercase())
        candidates = (f"VOL{number:03}" for number in range(1, len(used_names) + 2))
        return next(name for name in candidates if name not in used_names)

    def validate_numbering(self, volume: str, prefix: str, start: int | None) -> None:
        """Raise BadRequestError if `volume` or `start` has been used, or `prefix` is invalid."""
        _get_first_number(self._numbers.read_rows(), volume, prefix, start)

    def reserve_numbers(
        self, entries: pl.DataFrame, volume: str, prefix: str, start: int | None, digits: int
    ) -> pl.Series:
        """Reserve a number for each of `entries`, which have an identity and a `form`.

        The numbers stay reserved even if the volume is never finished.
        """

        def number_entries(assigned: pl.DataFrame) -> pl.DataFrame:
            first_number = _get_first_number(assigned, volume, prefix, start)
            last_number = first_number + entries.height - 1
            if len(str(last_number)) > digits:
                raise BadRequestError(
                    f"Bates number {last_number} does not fit in --digits {digits}; increase --digits"
                )
            return entries.with_columns(number=pl.int_range(pl.len()) + first_number).with_columns(
                prefix=pl.lit(_normalize_prefix(prefix)),
                volume=pl.lit(volume),
                bates=prefix + pl.col("number").cast(pl.String).str.zfill(digits),
            )

        return self._numbers.append_rows(number_entries)["bates"]

    def finish_volume(self, volume: str, numbers: pl.Series, snapshot: int, author: str) -> None:
        """Record `volume` as produced, with its Bates `numbers`."""
        entry = {"volume": volume, "first": numbers[0], "last": numbers[-1], "by": author, "documents": len(numbers)}
        self._volumes.append_rows(lambda _: pl.DataFrame([entry | {"snapshot": snapshot, "time": datetime.now(UTC)}]))


def _normalize_prefix(prefix: str) -> str:
    """Remove case and punctuation, because people read ABC-0001, abc0001 and ABC_0001 as the same number."""
    return "".join(filter(str.isalnum, prefix)).upper()


def _get_first_number(assigned: pl.DataFrame, volume: str, prefix: str, start: int | None) -> int:
    if prefix[-1].isdigit():
        raise BadRequestError(f"prefix must not end with a digit, got {prefix!r}; end it with a letter, - or _")
    if (assigned["volume"].str.to_uppercase() == volume.upper()).any():
        raise BadRequestError(f"the volume name {volume} has been used; pass a different --volume")
    numbers = assigned.filter(prefix=_normalize_prefix(prefix))
    next_number: int = numbers.select(pl.col("number").max().fill_null(0)).item() + 1
    if start is not None and start < next_number:
        raise BadRequestError(
            f"numbers up to {next_number - 1} have been used with prefix {prefix}; start at {next_number} or later"
        )
    return start or next_number
