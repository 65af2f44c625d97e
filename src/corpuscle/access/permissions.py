"""The read permissions of one user, computed from the current shares."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from corpuscle.utils.paths import is_within


def find_outermost_paths(paths: Iterable[str]) -> tuple[str, ...]:
    """Return those of `paths` that are not within another, sorted."""
    outermost_paths: list[str] = []
    for path in sorted(paths, key=lambda path: path.rstrip("/").split("/")):
        if not outermost_paths or not is_within(path, outermost_paths[-1]):
            outermost_paths.append(path)
    return tuple(sorted(outermost_paths))


@dataclass(frozen=True)
class Access:
    """The paths that one user may read. The defaults describe the operator, who can read the store directly."""

    user: str | None = None
    admin: bool = True
    roots: tuple[str, ...] = ("/",)  # the visible subtrees; no root is within another
    folders: tuple[str, ...] = ()  # the visible folders that exist even when empty
    descriptions: tuple[tuple[str, str], ...] = ()  # (path, description) of visible folders

    @property
    def is_unrestricted(self) -> bool:
        """Whether every path is visible."""
        return self.roots == ("/",)

    @cached_property
    def key(self) -> str:
        """A cache key, equal for users who may read the same files."""
        return hashlib.sha256(json.dumps(self.roots).encode()).hexdigest()[:16]

    def is_visible(self, path: str) -> bool:
        """Return whether the user may read `path`."""
        return any(is_within(path, root) for root in self.roots)

    def get_roots_within(self, folder: str) -> tuple[str, ...]:
        """Return the visible subtrees of `folder`.

        A saved result stores these roots, and is shown only to users for whom `has_access_to_all` is true of them.
        """
        return (folder,) if self.is_visible(folder) else tuple(root for root in self.roots if is_within(root, folder))

    def get_description(self, folder: str) -> str | None:
        """Return the description of `folder`, or None if it has none or is not visible."""
        return dict(self.descriptions).get(folder)

    def has_access_to_all(self, paths: Iterable[str]) -> bool:
        """Return whether every one of `paths` is visible."""
        return all(map(self.is_visible, paths))


OPERATOR = Access()
HOME_ROOT = "/home"
