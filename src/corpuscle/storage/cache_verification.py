"""Verifies the checksums of one corpus's cache entries on this machine, and deletes the damaged entries."""

import logging
from pathlib import Path

from corpuscle.storage.disk_cache import list_entries
from corpuscle.storage.sparse_file import SparseFile, is_sparse
from corpuscle.utils.checksums import verify_checksums
from corpuscle.utils.directories import remove_directory

_logger = logging.getLogger(__name__)


def verify_cache(cache_directory: Path, corpus_uri: str) -> tuple[int, list[str]]:
    """Return the number of entries checked, prepared models included, and the paths of those that were damaged."""
    models = (path for path in cache_directory.glob("models/*/") if path.suffix != ".draft")
    entries = [*list_entries(cache_directory, corpus_uri), *models]
    return len(entries), [str(entry) for entry in entries if not _verify_entry(entry)]


def _verify_entry(entry: Path) -> bool:
    try:
        manifest = verify_checksums(entry, rehash=True)
        if manifest is not None and not (is_sparse(manifest) and SparseFile(entry, rehash=True).damaged_block_count):
            return True
    except FileNotFoundError:
        _logger.debug("a mutable file of the cache entry %s is missing", entry)
    if not entry.exists():
        return True  # another process evicted it
    _logger.info("deleting the damaged cache entry %s", entry)
    remove_directory(entry)
    return False
