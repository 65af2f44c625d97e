"""Converts a Notion export to a tree of pages. A database becomes a table whose children are the pages of its rows.

Notion writes `Plan <id>.md` next to a directory `Plan <id>/` or `Plan/`. Both map to the path `Plan.md`, and links
between pages are rewritten to match.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import quote, unquote

from corpuscle.parsing.document import ContainerMember

_PAGE = re.compile(r"(?P<title>.*) (?P<id>[0-9a-f]{32})(?P<all>_all)?(?P<suffix>\.(?:md|csv|html))")
_LINK = re.compile(rb'(?:(?<=\]\()|(?<=href="))(?![a-z]+:)(?:[^()"\s#]|\([^()"\s]*\))+')


def is_export(names: Sequence[str]) -> bool:
    """Return whether the archive member `names` are those of a Notion export."""
    return any(map(_PAGE.fullmatch, names))


def get_sort_key(name: str) -> tuple[int, str]:
    """Return a key that sorts each page before its children."""
    return name.count("/"), name


def _build_name_mapping(names: Sequence[str]) -> dict[str, str]:
    new_names: dict[str, str] = {}
    new_directories: dict[str, str] = {"": ""}
    original_names = set(names)
    assigned_names = set[str]()

    def map_directory(directory: str) -> str:
        parent, _, name = directory.rpartition("/")
        return (
            new_directories[directory] if directory in new_directories else posixpath.join(map_directory(parent), name)
        )

    for name in sorted(names, key=get_sort_key):
        directory, _, leaf = name.rpartition("/")
        new_names[name] = posixpath.join(map_directory(directory), leaf)
        if not (page := _PAGE.fullmatch(leaf)):
            continue
        # A database is exported twice: as its current view, and as the full table with the suffix _all.
        is_view = not page["all"] and name.removesuffix(".csv") + "_all.csv" in original_names
        short_name = posixpath.join(
            map_directory(directory), page["title"] + (" (view)" if is_view else "") + page["suffix"]
        )
        if short_name not in assigned_names and short_name not in original_names:
            new_names[name] = short_name
            assigned_names.add(short_name)
        if not is_view:
            new_directories[posixpath.join(directory, f"{page['title']} {page['id']}")] = new_names[name]
            new_directories.setdefault(posixpath.join(directory, page["title"]), new_names[name])
    return new_names


def convert_export(names: Sequence[str], files: Iterable[ContainerMember]) -> Iterator[ContainerMember]:
    """Yield `files` with new names, parents and rewritten links. `names` lists all archive members."""
    new_names = _build_name_mapping(names)
    parent_names = set(new_names.values())
    for file in files:
        directory = posixpath.dirname(name := new_names[file.name])
        data = file.data
        if isinstance(data, bytes) and name.endswith((".md", ".html")):
            data = _rewrite_links(data, posixpath.dirname(file.name), directory, new_names)
        yield ContainerMember(name, data, file.modified, parent_name=directory if directory in parent_names else None)


def _rewrite_links(page: bytes, old_directory: str, new_directory: str, new_names: dict[str, str]) -> bytes:
    def rewrite_link(link: re.Match[bytes]) -> bytes:
        target = posixpath.normpath(posixpath.join(old_directory, unquote(link[0].decode(errors="replace"))))
        if target not in new_names:
            return link[0]
        # link by name, even if the target is an ancestor directory
        directory, name = posixpath.split(f"/{new_names[target]}")
        return quote(f"{posixpath.relpath(directory, f'/{new_directory}')}/{name}".removeprefix("./")).encode()

    return _LINK.sub(rewrite_link, page)
