"""The `Corpus` methods that upload, write and organize files. See docs/reference/service.md."""

from typing import Annotated

from pydantic import Field

from corpuscle.corpus.access_methods import AccessMethods
from corpuscle.schemas.results import Listing
from corpuscle.workspace.results import ChangeResult, FileVersion, PathDetails

ExpectedVersion = Annotated[
    int | None, Field(description="The version that you read. If it is outdated, nothing is changed.")
]
Description = Annotated[str | None, Field(description="The purpose of the folder. An empty string clears it.")]
Template = Annotated[str | None, Field(description="The initial Markdown of new notes in and below the folder.")]


class WorkspaceMethods(AccessMethods):
    def is_folder(self, path: str, *, user: str | None = None) -> bool:
        """Return whether `path` is a folder that `user` can see."""
        from corpuscle.workspace.file_details import is_directory

        return is_directory(self._workspace_context, path, user)

    def upload(
        self, path: str, data: bytes, version: ExpectedVersion = None, *, user: str | None = None
    ) -> ChangeResult:
        """Store a file of any format. The file is searchable when the call returns."""
        from corpuscle.workspace.file_operations import upload_file

        return upload_file(self._workspace_context, path, data, version, user)

    def write(
        self,
        path: Annotated[str, Field(description="The path of the note, ending in .md.")],
        text: Annotated[str | None, Field(description="The full Markdown; default: the folder's template.")] = None,
        version: ExpectedVersion = None,
        *,
        user: str | None = None,
    ) -> ChangeResult:
        """Write a Markdown note. To replace a note, pass the `version` that `details` returns."""
        from corpuscle.workspace.file_operations import write_note

        return write_note(self._workspace_context, path, text, version, user)

    def edit(
        self,
        path: str,
        old: Annotated[str, Field(description="Text that occurs exactly once in the note.")],
        new: Annotated[str, Field(description="The replacement text.")],
        version: ExpectedVersion = None,
        *,
        user: str | None = None,
    ) -> ChangeResult:
        """Replace one passage of a Markdown note."""
        from corpuscle.workspace.file_operations import edit_note

        return edit_note(self._workspace_context, path, old, new, version, user)

    def mkdir(
        self, path: str, description: Description = None, template: Template = None, *, user: str | None = None
    ) -> ChangeResult:
        """Create a folder that is kept even when it is empty."""
        from corpuscle.workspace.file_operations import create_directory

        return create_directory(self._workspace_context, path, description, template, user)

    def describe(
        self, path: str, description: Description = None, template: Template = None, *, user: str | None = None
    ) -> ChangeResult:
        """Set a folder's description, or the template for its new notes."""
        from corpuscle.workspace.file_operations import describe_directory

        return describe_directory(self._workspace_context, path, description, template, user)

    def move(
        self,
        path: str,
        to: Annotated[str, Field(description="The full destination path.")],
        version: ExpectedVersion = None,
        *,
        user: str | None = None,
    ) -> ChangeResult:
        """Move a file or a folder together with its shares. The result lists the links that broke."""
        from corpuscle.workspace.file_operations import move_path

        return move_path(self._workspace_context, path, to, version, user)

    def rename(self, path: str, name: str, version: ExpectedVersion = None, *, user: str | None = None) -> ChangeResult:
        """Rename a file or a folder."""
        from corpuscle.workspace.file_operations import rename_path

        return rename_path(self._workspace_context, path, name, version, user)

    def delete(
        self, path: str, recursive: bool = False, version: ExpectedVersion = None, *, user: str | None = None
    ) -> ChangeResult:
        """Delete a file or a folder. Earlier snapshots contain it until they expire."""
        from corpuscle.workspace.file_operations import delete_path

        return delete_path(self._workspace_context, path, recursive, version, user)

    def details(self, path: str, *, user: str | None = None) -> PathDetails:
        """Return a file's version and author or a folder's description and template, and whether you can edit it."""
        from corpuscle.workspace.file_details import get_details

        return get_details(self._workspace_context, path, user)

    def history(
        self, path: str, limit: Annotated[int, Field(ge=1, le=1000)] = 50, *, user: str | None = None
    ) -> Listing[FileVersion]:
        """List the versions of an upload or a note, newest first, each with its author."""
        from corpuscle.workspace.file_details import list_versions

        return list_versions(self._workspace_context, path, limit, user)

    def download(self, path: str, snapshot: int | None = None, *, user: str | None = None) -> bytes:
        """Return the original bytes of a file or of a container's member."""
        from corpuscle.workspace.file_details import download_file

        return download_file(self._workspace_context, path, snapshot, user)
