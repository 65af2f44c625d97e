"""Every top-level prefix of a corpus's object keys, with its owner and what a purge does to it."""

from enum import Enum, StrEnum, auto
from typing import NamedTuple


class ObjectPrefix(StrEnum):
    """The first segment of an object key. The values are part of the stored format."""

    ANSWERS = "answers"
    AUDIT = "audit"
    CHUNKS = "chunks"
    DISCOVERY = "discovery"
    DOCUMENTS = "documents"
    DRAFTS = "drafts"
    ERASURES = "erasures"
    FILES = "files"
    INDEXES = "indexes"
    JOBS = "jobs"
    ORIGINALS = "originals"
    OUTBOX = "outbox"
    PEOPLE = "people"
    REPORTS = "reports"
    REVIEWS = "reviews"
    RUNS = "runs"
    SNAPSHOTS = "snapshots"
    VECTORS = "vectors"
    VERSIONS = "versions"


class PurgePolicy(Enum):
    """What a purge does under a prefix. Every policy but `RETAIN` also erases noncurrent object versions."""

    COLLECT_GARBAGE = auto()  # snapshots get replacement objects, and unreferenced objects are deleted
    CALL_ERASE_FUNCTION = auto()  # see corpus/purge_hooks.py
    DELETE_CHECKPOINTS = auto()  # runs that started before the purge can no longer commit
    RETAIN_CURRENT_VERSIONS = auto()
    RETAIN = auto()


class PrefixDeclaration(NamedTuple):
    """The owner and the purge policy of one prefix."""

    owner: str  # the package that defines the objects' format
    purge_policy: PurgePolicy


PREFIX_DECLARATIONS = {
    ObjectPrefix.FILES: PrefixDeclaration("ingest", PurgePolicy.COLLECT_GARBAGE),
    ObjectPrefix.DOCUMENTS: PrefixDeclaration("ingest", PurgePolicy.COLLECT_GARBAGE),
    ObjectPrefix.CHUNKS: PrefixDeclaration("ingest", PurgePolicy.COLLECT_GARBAGE),
    ObjectPrefix.VECTORS: PrefixDeclaration("ingest", PurgePolicy.COLLECT_GARBAGE),
    ObjectPrefix.INDEXES: PrefixDeclaration("ingest", PurgePolicy.COLLECT_GARBAGE),
    ObjectPrefix.ERASURES: PrefixDeclaration("maintenance", PurgePolicy.COLLECT_GARBAGE),
    ObjectPrefix.ORIGINALS: PrefixDeclaration("workspace", PurgePolicy.COLLECT_GARBAGE),
    ObjectPrefix.DRAFTS: PrefixDeclaration("storage", PurgePolicy.COLLECT_GARBAGE),
    ObjectPrefix.VERSIONS: PrefixDeclaration("workspace", PurgePolicy.COLLECT_GARBAGE),
    ObjectPrefix.ANSWERS: PrefixDeclaration("agent", PurgePolicy.CALL_ERASE_FUNCTION),
    ObjectPrefix.REVIEWS: PrefixDeclaration("review", PurgePolicy.CALL_ERASE_FUNCTION),
    ObjectPrefix.AUDIT: PrefixDeclaration("access", PurgePolicy.CALL_ERASE_FUNCTION),
    ObjectPrefix.OUTBOX: PrefixDeclaration("storage", PurgePolicy.CALL_ERASE_FUNCTION),
    ObjectPrefix.DISCOVERY: PrefixDeclaration("discovery", PurgePolicy.CALL_ERASE_FUNCTION),
    ObjectPrefix.RUNS: PrefixDeclaration("storage", PurgePolicy.DELETE_CHECKPOINTS),
    ObjectPrefix.JOBS: PrefixDeclaration("serve", PurgePolicy.RETAIN_CURRENT_VERSIONS),
    ObjectPrefix.SNAPSHOTS: PrefixDeclaration("storage", PurgePolicy.RETAIN),
    ObjectPrefix.PEOPLE: PrefixDeclaration("access", PurgePolicy.RETAIN),
    ObjectPrefix.REPORTS: PrefixDeclaration("flows", PurgePolicy.RETAIN),
}

STANDING_QUESTIONS_PREFIX = f"{ObjectPrefix.REVIEWS}/standing"
JOB_RESULTS_PREFIX = f"{ObjectPrefix.REVIEWS}/jobs"


def find_prefixes(*policies: PurgePolicy) -> tuple[ObjectPrefix, ...]:
    """Return the prefixes whose purge policy is one of `policies`."""
    return tuple(prefix for prefix, declaration in PREFIX_DECLARATIONS.items() if declaration.purge_policy in policies)
