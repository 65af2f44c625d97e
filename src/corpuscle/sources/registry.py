"""Opens the connector for a source's URI. Add a new kind of source here."""

from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.settings.s3 import DEFAULT_S3_OPTIONS
from corpuscle.schemas.snapshot import SourceOptions
from corpuscle.sources.base import SourceReader
from corpuscle.sources.local_source import LocalSource
from corpuscle.sources.upload_source import UPLOADS_SCHEME, UploadSource
from corpuscle.storage.object_store import ObjectStore


def open_source(
    uri: str, mount: str, options: SourceOptions | None = None, store: ObjectStore | None = None
) -> SourceReader:
    """Return the connector for `uri`, mounted at `mount`. Only a source of uploads requires `store`."""
    options = options or SourceOptions()
    if store and uri.startswith(UPLOADS_SCHEME):
        return UploadSource(uri, mount, options, store)
    if uri.startswith("s3://"):
        from corpuscle.sources.s3_source import S3Source

        return S3Source(uri, mount, options, store.s3_options if store else DEFAULT_S3_OPTIONS)
    if options.inventory or options.profile:
        raise BadRequestError(f"{uri} is a local directory; --inventory and --source-profile are for S3")
    return LocalSource(uri, mount, options)
