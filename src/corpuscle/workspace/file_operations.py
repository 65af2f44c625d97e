"""Uploads, writes, moves and deletes files and directories on behalf of a user."""

import unicodedata
from collections.abc import Callable
from typing import TYPE_CHECKING

from corpuscle.access.audit_log import OPERATOR_NAME
from corpuscle.access.directory import Directory, FolderRecord, Relocation
from corpuscle.access.permissions import HOME_ROOT
from corpuscle.query.context import QueryContext
from corpuscle.schemas.errors import BadRequestError, ConflictError
from corpuscle.schemas.object_keys import ObjectPrefix
from corpuscle.storage.outbox import log_failure
from corpuscle.utils.formatting import format_bytes, format_count
from corpuscle.utils.paths import get_base_name, get_parent_path, is_within, normalize_path
from corpuscle.workspace.context import WorkspaceContext
from corpuscle.workspace.file_details import find_container, get_upload_stamp, is_directory
from corpuscle.workspace.notes import NOTE_SUFFIXES, decode_note
from corpuscle.workspace.results import ChangeResult

if TYPE_CHECKING:
    from corpuscle.ingest.executor import TaskExecutor


MAX_DESCRIPTION_CHARS = 2_000
MAX_TEMPLATE_CHARS = 20_000


def _get_actor_name(user: str | None) -> str:
    return user or OPERATOR_NAME


def _index_after_commit(
    context: WorkspaceContext, user: str | None, before: QueryContext, executor: TaskExecutor
) -> None:
    with log_failure("embed or compact after a change, which the next refresh will do"):
        old_ids = {segment.id for segment in before.snapshot.segments}
        new_ids = {segment.id for segment in context.get_latest_view(user).snapshot.segments}
        context.embed_and_compact(context.settings, executor, new_ids - old_ids)


def _add_warnings(
    context: WorkspaceContext, user: str | None, result: ChangeResult, add_warnings: Callable[[QueryContext], None]
) -> ChangeResult:
    """Add warnings to the `result` of a committed change. A failure to compute them does not fail the change."""
    with log_failure(f"check the links and duplicates after the {result.action} in snapshot {result.snapshot}"):
        add_warnings(context.get_latest_view(user))
    return result


def _resolve_writable_path(context: WorkspaceContext, user: str | None, raw_path: str) -> tuple[QueryContext, str]:
    from corpuscle.workspace.uploads import resolve_upload_mount

    path = normalize_path(raw_path)
    context.directory.get_directory().require_owner(user, path)
    if user is None:
        context.ensure_first_snapshot()
    view = context.get_latest_view(user)
    # macOS sends decomposed (NFD) names, and other systems send composed (NFC) ones.
    path = path if view.catalog.has_path(path) else unicodedata.normalize("NFC", path)
    directory = context.directory.get_directory(view.snapshot)
    directory.require_owner(user, path)
    resolve_upload_mount(view.snapshot, path)
    if container := find_container(view, path):
        raise BadRequestError(f"{container} is a file, so nothing below it can be changed; replace the whole file")
    if is_within(path, HOME_ROOT) and path.split("/")[2] not in directory.users:
        raise BadRequestError(
            f"{HOME_ROOT} contains only users' home folders; add the user {path.split('/')[2]!r} first"
        )
    return view, path


def _put_file(
    context: WorkspaceContext, user: str | None, raw_path: str, data: bytes, action: str, version: int | None
) -> ChangeResult:
    from corpuscle.workspace.change_warnings import add_write_warnings
    from corpuscle.workspace.uploads import UploadWriter

    max_bytes = min(context.settings.max_upload_bytes, context.settings.max_file_bytes)
    if len(data) > max_bytes:
        raise BadRequestError(
            f"{raw_path} is over {format_bytes(max_bytes)}; "
            "ingest it as a source, or raise max_upload_bytes and max_file_bytes"
        )
    before, path = _resolve_writable_path(context, user, raw_path)
    if is_directory(context, path, user):
        raise ConflictError(f"{path} is a folder; include the file name in the path")
    with context.open_parse_executor(path) as executor:
        writer = UploadWriter(context.settings, executor, _get_actor_name(user))
        snapshot, new_version = writer.put_file(path, data, action, version)
        _index_after_commit(context, user, before, executor)
    result = ChangeResult(
        action=action, path=path, by=_get_actor_name(user), snapshot=snapshot.number, files=1, version=new_version
    )
    return _add_warnings(context, user, result, lambda after: add_write_warnings(after, result, is_new=version is None))


def upload_file(
    context: WorkspaceContext, path: str, data: bytes, version: int | None, user: str | None
) -> ChangeResult:
    """Store `data` at `path`. To replace a file, `version` must be its current version."""
    return _put_file(context, user, path, data, "upload", version)


def write_note(
    context: WorkspaceContext, path: str, text: str | None, version: int | None, user: str | None
) -> ChangeResult:
    """Store a Markdown note. If `text` is None, a new note starts from its folder's template."""
    if not normalize_path(path).lower().endswith(NOTE_SUFFIXES):
        raise BadRequestError(f"a note's path must end in .md, got {path}; use upload for other files")
    if text is None and version is None:
        text = context.directory.get_directory().find_template(user, normalize_path(path))
    if text is None:
        raise BadRequestError(f"text is required for {path}, unless it is a new note in a folder with a template")
    return _put_file(context, user, path, text.encode(errors="surrogateescape"), "write", version)


def edit_note(
    context: WorkspaceContext, path: str, old: str, new: str, version: int | None, user: str | None
) -> ChangeResult:
    """Replace the single occurrence of `old` in a note with `new`, preserving the note's line endings."""
    from corpuscle.workspace.uploads import require_version

    view, path = _resolve_writable_path(context, user, path)
    stamp = get_upload_stamp(view, view.catalog.resolve_path(path))
    if stamp is None or not path.lower().endswith(NOTE_SUFFIXES):
        raise BadRequestError(f"{path} is not a Markdown note, so it cannot be edited")
    require_version(path, stamp, stamp.number if version is None else version)
    data = context.store.get_object(f"{ObjectPrefix.ORIGINALS}/{stamp.sha256}")
    text, old, new = (part.replace("\r\n", "\n") for part in (decode_note(data, path), old, new))
    match_count = text.count(old) if old else 0
    if match_count == 0:
        raise BadRequestError(f"{path} does not contain that text; read it again, and copy the passage exactly")
    if match_count > 1:
        raise BadRequestError(f"{path} contains that text {match_count:,} times; include more surrounding text")
    text = text.replace(old, new).replace("\n", "\r\n" if b"\r\n" in data else "\n")
    return _put_file(context, user, path, text.encode(errors="surrogateescape"), "edit", stamp.number)


def create_directory(
    context: WorkspaceContext, path: str, description: str | None, template: str | None, user: str | None
) -> ChangeResult:
    """Create an empty folder at `path`, with an optional description and note template."""
    view, path = _resolve_writable_path(context, user, path)
    if view.catalog.has_path(path):
        raise ConflictError(f"{path} already exists; choose another name")
    return _update_directory_entry(context, user, "mkdir", view, path, description, template)


def describe_directory(
    context: WorkspaceContext, path: str, description: str | None, template: str | None, user: str | None
) -> ChangeResult:
    """Set a folder's description and note template. None leaves a value unchanged."""
    context.directory.get_directory().require_owner(user, normalize_path(path))
    view = context.get_latest_view(user)
    path = view.catalog.resolve_path(path)
    if view.catalog.find_row(path) is not None:
        raise BadRequestError(f"{path} is a file; only a folder has a description")
    return _update_directory_entry(context, user, "describe", view, path, description, template)


def _update_directory_entry(
    context: WorkspaceContext,
    user: str | None,
    action: str,
    view: QueryContext,
    path: str,
    description: str | None,
    template: str | None,
) -> ChangeResult:
    if len(description or "") > MAX_DESCRIPTION_CHARS or len(template or "") > MAX_TEMPLATE_CHARS:
        raise BadRequestError(
            f"description must have at most {MAX_DESCRIPTION_CHARS:,} characters and template at most "
            f"{MAX_TEMPLATE_CHARS:,}, got {len(description or ''):,} and {len(template or ''):,}"
        )

    def apply_change(directory: Directory) -> None:
        folder = directory.folders.setdefault(path, FolderRecord())
        folder.made |= action == "mkdir"
        folder.description = folder.description if description is None else description.strip()
        folder.template = folder.template if template is None else template

    context.update_directory(user, apply_change, action, path)
    return ChangeResult(action=action, path=path, by=_get_actor_name(user), snapshot=view.snapshot.number)


def _resolve_removable_path(context: WorkspaceContext, user: str | None, raw_path: str) -> tuple[QueryContext, str]:
    view, path = _resolve_writable_path(context, user, raw_path)
    if (
        get_parent_path(view.catalog.resolve_path(path)) == HOME_ROOT
        and get_base_name(path) in context.directory.get_accounts().active_users
    ):
        raise BadRequestError(f"{path} is a home folder; it cannot be moved or deleted while its user is active")
    return view, path


def _relocate_path(
    context: WorkspaceContext, user: str | None, before: QueryContext, path: str, to: str | None, version: int | None
) -> ChangeResult:
    """Move `path` to `to`, or delete it if `to` is None, together with its shares."""
    from corpuscle.workspace.change_warnings import add_relocation_warnings
    from corpuscle.workspace.relocation import relocate_uploads

    catalog = before.catalog
    parent = get_parent_path(path)
    action = "move" if to else "delete"
    row_count = len(catalog.find_rows_below(path)) + (catalog.find_row(path) is not None)
    is_refilled = bool(to and row_count and is_within(to, parent))
    is_emptied = (
        before.access.is_visible(parent) and len(catalog.find_rows_below(parent)) == row_count and not is_refilled
    )
    relocation = Relocation(path=path, to=to, emptied_parent=parent if is_emptied and parent != "/" else None)
    result = ChangeResult(action=action, path=to or path, by=_get_actor_name(user), snapshot=before.snapshot.number)
    if row_count or version is not None:
        snapshot, result.files, result.version = relocate_uploads(
            context.store, relocation, _get_actor_name(user), version
        )
        result.snapshot = snapshot.number
    else:  # an empty folder exists only in the directory
        paths = filter(None, [path, to])
        context.update_directory(
            user,
            lambda directory: directory.apply_relocation(relocation),
            action,
            *paths,
            files=0,
            snapshot=result.snapshot,
        )
    return _add_warnings(context, user, result, lambda after: add_relocation_warnings(before, after, path, to, result))


def move_path(context: WorkspaceContext, path: str, to: str, version: int | None, user: str | None) -> ChangeResult:
    """Move the file or folder at `path` to the unused path `to`."""
    before, path = _resolve_removable_path(context, user, path)
    to = _resolve_writable_path(context, user, to)[1]
    if before.catalog.has_path(to):
        raise ConflictError(f"{to} already exists; pass the full new path, such as {to}/{get_base_name(path)}")
    if is_within(to, path):
        raise BadRequestError(f"{path} cannot be moved into itself")
    return _relocate_path(context, user, before, path, to, version)


def rename_path(context: WorkspaceContext, path: str, name: str, version: int | None, user: str | None) -> ChangeResult:
    """Rename the file or folder at `path` to `name`, within its folder."""
    if "/" in name or name.strip() in ("", ".", ".."):
        raise BadRequestError(f"cannot use the name {name!r}; to change its folder, use move")
    return move_path(context, path, f"{get_parent_path(normalize_path(path))}/{name}", version, user)


def delete_path(
    context: WorkspaceContext, path: str, recursive: bool, version: int | None, user: str | None
) -> ChangeResult:
    """Delete the file or folder at `path`. A folder that contains files requires `recursive`."""
    before, path = _resolve_removable_path(context, user, path)
    file_count = before.select_files(path).files["root"].null_count()
    if file_count and before.catalog.find_row(path) is None and not recursive:
        raise BadRequestError(
            f"{path} contains {format_count(file_count, 'file')}; set recursive to delete its contents too"
        )
    return _relocate_path(context, user, before, path, None, version)
