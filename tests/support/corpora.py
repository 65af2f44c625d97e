"""Inspects a corpus, and injects crashes and concurrent commits into its writers."""

import io
import tarfile
from contextlib import ExitStack, contextmanager
from itertools import product
from unittest.mock import patch

import polars as pl

from corpuscle.schemas.tables import FILES
from corpuscle.storage import snapshots
from corpuscle.storage.local_store import LocalStore
from corpuscle.storage.s3_store import S3Store


class SimulatedCrash(BaseException):
    """Simulates the death of the process. It is not an `Exception`, so that no handler catches it."""


def read_file_table(corpus, snapshot=None):
    return corpus.store.read_tables(snapshots.load_snapshot(corpus.store, snapshot).list_file_tables(), FILES).sort(
        "path"
    )


def read_texts(corpus, snapshot=None):
    """Return {path: Markdown} from the stored tables."""
    schema = pl.Schema({"content_id": pl.String, "markdown": pl.String})
    tables = [segment.documents for segment in snapshots.load_snapshot(corpus.store, snapshot).segments]
    markdown = dict(corpus.store.read_tables(tables, schema).iter_rows())
    return {
        path: id and markdown[id]
        for path, id in read_file_table(corpus, snapshot).select("path", "content_id").iter_rows()
    }


def find_objects_containing(store, word):
    """Return the keys of the objects that contain `word`, after decoding Parquet and tar files."""

    def decode_object(key):
        data = store.get_object(key)
        if key.endswith(".parquet"):
            return str(pl.read_parquet(data).rows()).encode()
        if key.endswith(".tar"):
            with tarfile.open(fileobj=io.BytesIO(data)) as archive:
                return b"".join(archive.extractfile(member).read() for member in archive if member.isfile())
        return data

    return [stored.key for stored in store.list_objects("") if word.encode() in decode_object(stored.key)]


@contextmanager
def intercept_writes(hook):
    """Call `hook(key)` before each object is created or deleted, in a local or S3 store."""

    def wrap_method(original_method):
        def call_with_hook(store, key, *data):
            for object_key in [key] if data else key:
                hook(object_key)
                result = original_method(store, object_key, *data) if data else original_method(store, [object_key])
            return result if data else None

        return call_with_hook

    with ExitStack() as stack:
        for store_class, name in product((LocalStore, S3Store), ("create_object", "delete_objects")):
            stack.enter_context(patch.object(store_class, name, wrap_method(getattr(store_class, name))))
        yield


def crash_at_write(fragment="", nth=1):
    """Raise `SimulatedCrash` at the `nth` write to a key that contains `fragment`, and at every later write."""
    match_count = 0

    def check_write(key):
        nonlocal match_count
        match_count += fragment in key
        if match_count >= nth:
            raise SimulatedCrash

    return intercept_writes(check_write)


@contextmanager
def inject_concurrent_writer(writer, at="snapshots/"):
    """Call `writer` just before the first write to a key that contains `at`."""
    pending_writers = [writer]
    with intercept_writes(lambda key: at in key and pending_writers and pending_writers.pop()()):
        yield
    assert not pending_writers
