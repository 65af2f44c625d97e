"""The snapshot: a manifest that references every object of one state of a corpus. Field names are stored JSON keys."""

import hashlib
from datetime import datetime

from pydantic import BaseModel, ConfigDict

FORMAT_VERSION = 1


class FrozenModel(BaseModel):
    """An immutable, hashable model."""

    model_config = ConfigDict(frozen=True)


class ObjectRef(FrozenModel):
    """A reference to a stored object, with its size and checksum."""

    key: str
    size: int
    sha256: str


class EmbedderConfig(FrozenModel):
    """The parameters that determine chunk boundaries and vectors."""

    model: str
    revision: str
    query_prefix: str
    document_prefix: str
    window_tokens: int
    dimensions: int

    @property
    def id(self) -> str:
        """Identifies the vectors. It excludes `query_prefix`, on which no stored vector depends."""
        return hashlib.sha256(self.model_dump_json(exclude={"query_prefix"}).encode()).hexdigest()[:16]


class SegmentVectors(FrozenModel):
    """The vector table and the vector index of a segment."""

    table: ObjectRef
    index: ObjectRef


class Segment(FrozenModel):
    """A group of documents with their chunks, indexes and vectors, computed with the snapshot's embedder."""

    id: str
    documents: ObjectRef
    chunks: ObjectRef
    indexes: dict[str, ObjectRef]
    vectors: SegmentVectors | None = None
    document_count: int
    chunk_count: int
    text_bytes: int

    def list_objects(self) -> list[ObjectRef]:
        """List the objects that this segment references."""
        vectors = (self.vectors.table, self.vectors.index) if self.vectors else ()
        return [self.documents, self.chunks, *self.indexes.values(), *vectors]


class SourceOptions(FrozenModel):
    """The options for reading a source. They persist between refreshes."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    inventory: str = ""
    profile: str = ""


class SourceRecord(FrozenModel):
    """The stored state of one mounted source."""

    uri: str
    options: SourceOptions = SourceOptions()
    parser: str = ""  # the parser configuration that its files were last checked against
    parser_settings: dict[str, str | int] = {}  # the explicitly set parser settings, which later runs reuse
    files: tuple[ObjectRef, ...] = ()  # in path order, except that members are in their container's table

    @property
    def is_uploads(self) -> bool:
        """Whether this source is uploads and notes. Only the snapshot lists those, so no refresh can restore them."""
        return self.uri.startswith("uploads:")


class Hold(FrozenModel):
    """A legal hold on a path."""

    reason: str
    created: datetime


class Erasures(FrozenModel):
    """The replacements that purges made in earlier snapshots. None means that the entire object was erased."""

    files: dict[str, ObjectRef | None] = {}  # by the key of the replaced table
    segments: dict[str, Segment | None] = {}  # by the id of the replaced segment
    contents: dict[str, list[str]] = {}  # the erased content ids, by tombstone


class Snapshot(FrozenModel):
    """One committed state of a corpus."""

    format: int = FORMAT_VERSION
    number: int
    commit_id: str
    created: datetime
    operation: str
    embedder: EmbedderConfig
    sources: dict[str, SourceRecord] = {}  # by mount
    segments: tuple[Segment, ...] = ()

    # The remaining fields describe the entire corpus. Only their values in the latest snapshot apply.
    holds: dict[str, Hold] = {}  # by path
    tombstones: tuple[str, ...] = ()  # purged paths, which refreshes exclude
    purges: int = 0  # the purge count. Data cached under a lower count may contain erased text
    erasures: ObjectRef | None = None
    oldest: int = 1  # snapshots with a lower number have expired, except those in `held`
    held: tuple[int, ...] = ()  # the numbers of older snapshots that a legal hold retains
    last_relocation: int = 0  # the number of the latest snapshot that moved or deleted uploads, and so their shares
    retired_versions: dict[str, ObjectRef] = {}  # by mount: the last version number of each vacated upload path

    def list_file_tables(self) -> list[ObjectRef]:
        """List the files tables of all sources."""
        return [ref for source in self.sources.values() for ref in source.files]

    def list_objects(self) -> list[ObjectRef]:
        """List every object that this snapshot references."""
        segment_objects = (ref for segment in self.segments for ref in segment.list_objects())
        erasures = [self.erasures] if self.erasures else []
        return [*self.list_file_tables(), *segment_objects, *erasures, *self.retired_versions.values()]

    def list_readable_numbers(self) -> list[int]:
        """List the numbers of the unexpired snapshots up to this one, oldest first."""
        return [*self.held, *range(self.oldest, self.number + 1)]
