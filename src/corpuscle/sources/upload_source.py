"""The source connector for uploads and notes. The snapshot's rows are its listing, and `originals/` has its bytes."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple, Self

import polars as pl

from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.schemas.snapshot import Snapshot, SourceOptions
from corpuscle.schemas.tables import LISTING
from corpuscle.sources.base import ListingCallback, SourceListing, SourceReader
from corpuscle.storage import snapshots
from corpuscle.storage.object_store import ObjectStore

UPLOADS_SCHEME = "uploads:"  # the source's URI is this, followed by the mount
# An upload's version begins with the name of its original, even if it was too large to get a content id.
UPLOADED_ID = pl.col("version").str.extract("^([0-9a-f]{64})")


class UploadVersion(NamedTuple):
    """The fields that the `version` column of an uploaded file encodes."""

    sha256: str
    number: int
    action: str
    previous_snapshot: int  # the number of a snapshot that contains the previous version
    time: datetime
    by: str

    def __str__(self) -> str:
        return (
            f"{self.sha256} {self.number} {self.action} {self.previous_snapshot} {self.time.timestamp():.0f} {self.by}"
        )

    @classmethod
    def from_string(cls, version: str) -> Self:
        """Parse a value of the `version` column."""
        sha256, number, action, previous_snapshot, time, by = version.split(" ", 5)
        return cls(sha256, int(number), action, int(previous_snapshot), datetime.fromtimestamp(int(time), UTC), by)


def read_uploaded_files(store: ObjectStore, snapshot: Snapshot | None, mount: str) -> pl.DataFrame:
    """Return the LISTING columns, `file_id` and `root` of the files of `mount`, without container members."""
    source = snapshot.sources.get(mount) if snapshot else None
    schema = pl.Schema({**LISTING, "file_id": pl.String(), "root": pl.String()})
    return store.read_tables(source.files if source else (), schema).filter(pl.col("root").is_null())


# Maps a mount's current files, and their snapshot, to its new files.
ListingUpdate = Callable[[pl.DataFrame, Snapshot], pl.DataFrame]


class UploadSource(SourceReader):
    """Reads the uploads of one mount from the corpus's own store."""

    def __init__(
        self,
        uri: str,
        mount: str,
        options: SourceOptions,
        store: ObjectStore,
        update_listing: ListingUpdate | None = None,
        parser_config: str | None = None,
    ) -> None:
        """Create the source. A workspace change passes `update_listing` and `parser_config`; a refresh does not."""
        super().__init__(uri, mount, options)
        self._corpus_uri = store.uri
        self._update_listing = update_listing
        self._parser_config = parser_config
        self._s3_options = store.s3_options

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_update_listing": None}  # a worker only fetches

    @property
    def _store(self) -> ObjectStore:
        from corpuscle.storage.locations import open_store

        return open_store(self._corpus_uri, self._s3_options)

    def has_entries(self) -> bool:
        """Return True, because a mount of uploads may be empty."""
        return True

    def list_files(self, skipped_locations: Sequence[str], on_batch: ListingCallback | None = None) -> SourceListing:
        """List the uploads of the latest snapshot, with `update_listing` applied."""
        latest = snapshots.load_snapshot(self._store)
        files = read_uploaded_files(self._store, latest, self.mount).select(LISTING.names())
        if self._update_listing:
            files = self._update_listing(files, latest)
        # A file listed as archived is not retried, so a file that hangs its parser does not delay later changes.
        source_record = latest.sources.get(self.mount)
        should_skip_retries = source_record is not None and source_record.parser == self._parser_config
        return SourceListing(files.sort("path").with_columns(archived=should_skip_retries), excluded_count=0)

    def get_known_hashes(self, files: pl.DataFrame) -> pl.Series:
        """Return the SHA-256 with which the `version` of each of `files` begins."""
        return files.select(UPLOADED_ID).to_series()

    def _read_file(self, key: bytes, version: str) -> bytes:
        return self._store.get_object(f"{ObjectPrefix.ORIGINALS}/{UploadVersion.from_string(version).sha256}")
