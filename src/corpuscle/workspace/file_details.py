"""Reads the details, versions and original bytes of files."""

from itertools import islice

from corpuscle.access import audit_log
from corpuscle.access.audit_log import FILE_SYSTEM
from corpuscle.access.permissions import HOME_ROOT
from corpuscle.query.context import QueryContext
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.results import Listing
from corpuscle.sources.upload_source import UploadVersion
from corpuscle.utils.paths import get_parent_path, is_within, normalize_path
from corpuscle.workspace.context import WorkspaceContext
from corpuscle.workspace.results import FileVersion, PathDetails


def get_upload_stamp(view: QueryContext, path: str) -> UploadVersion | None:
    """Return an upload's version stamp, or None for a folder, a container's member or an ingested file."""
    is_uploaded = any(source.is_uploads and is_within(path, mount) for mount, source in view.snapshot.sources.items())
    if not is_uploaded or (catalog_row := view.catalog.find_row(path)) is None or find_container(view, path):
        return None
    return UploadVersion.from_string(view.catalog.files["version"][catalog_row])


def find_container(view: QueryContext, path: str) -> str | None:
    """Return the nearest ancestor of `path` that is a file, or None."""
    while (path := get_parent_path(path)) != "/":
        if view.catalog.find_row(path) is not None:
            return path
    return None


def is_directory(context: WorkspaceContext, path: str, user: str | None) -> bool:
    """Return whether `path` exists in the user's view and is not a file."""
    catalog = context.get_view(user, None).catalog
    path = normalize_path(path)
    return catalog.has_path(path) and catalog.find_row(path) is None


def get_details(context: WorkspaceContext, path: str, user: str | None) -> PathDetails:
    """Return the permissions, description and last change of `path`, as `user` sees them."""
    from corpuscle.workspace.uploads import resolve_upload_mount

    directory = context.directory.get_directory()
    view = context.get_view(user, None)
    path = view.catalog.resolve_path(path)
    catalog_row = view.catalog.find_row(path)
    is_owner = directory.is_owner(user, path)
    details = PathDetails(
        path=path, kind="folder" if catalog_row is None else "file", can_write=is_owner, can_share=is_owner
    )
    try:
        resolve_upload_mount(view.snapshot, path if catalog_row is not None else f"{path.rstrip('/')}/_")
        details.can_write &= path != HOME_ROOT and not find_container(view, path)
    except BadRequestError:
        details.can_write = False
    details.description = view.access.get_description(path)
    details.template = directory.find_template(user, path)
    if stamp := get_upload_stamp(view, path):
        details.version = stamp.number
        details.changed_by = stamp.by
        details.changed = stamp.time
        details.has_original = True
    elif catalog_row is not None:
        details.changed, content_id = view.catalog.files.select("modified", "content_id").row(catalog_row)
        details.changed_by = None if find_container(view, path) else FILE_SYSTEM
        details.has_original = content_id is not None
    return details


def list_versions(context: WorkspaceContext, path: str, limit: int, user: str | None) -> Listing[FileVersion]:
    """Return up to `limit` versions of the upload at `path`, newest first."""
    from corpuscle.workspace.uploads import iterate_versions

    view = context.get_view(user, None)
    path = view.catalog.resolve_path(path)
    stamp = get_upload_stamp(view, path)
    items = list(islice(iterate_versions(context.store, view.snapshot, view.access, path), limit)) if stamp else []
    notes = [] if stamp else ["only uploads and notes have versions; `diff` compares snapshots"]
    return Listing[FileVersion](items=items, total=len(items) if len(items) < limit else None, notes=notes)


def download_file(context: WorkspaceContext, path: str, snapshot: int | None, user: str | None) -> bytes:
    """Return the original bytes of `path` in `snapshot`, and record the download in the audit log."""
    from corpuscle.workspace.downloads import read_original

    view = context.get_view(user, snapshot)
    path = view.catalog.resolve_path(path)
    with context.open_parse_executor(path) as executor:
        data = read_original(view, path, executor)
    audit_log.record_event(context.store, user, "download", [path], snapshot=view.snapshot.number)
    return data
