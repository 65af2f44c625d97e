"""The interface of a document source, which is listed completely and then fetched file by file."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

import polars as pl

from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.snapshot import SourceOptions
from corpuscle.schemas.tables import LISTING
from corpuscle.utils.globs import translate_glob

_LISTED_SCHEMA = pl.Schema({**LISTING, "archived": pl.Boolean()})

ListingCallback = Callable[[pl.DataFrame], None]  # receives each batch of a listing as it arrives


@dataclass(frozen=True)
class SourceListing:
    """The files that a source contains."""

    files: pl.DataFrame  # the LISTING columns and `archived`, sorted by path
    excluded_count: int  # the files that the include and exclude globs filtered out
    as_of: datetime | None = None  # set if the listing was taken earlier, as an inventory is


def _build_globs_regex(globs: Sequence[str]) -> str:
    """Return a case-insensitive regular expression for the paths that match any of `globs`.

    As in .gitignore, a glob with no inner slash matches a name at any depth, and a directory matches its descendants.
    """
    alternatives = (
        ("^" if "/" in glob.rstrip("/") else "(?:^|/)") + translate_glob(_strip_glob(glob)) for glob in globs
    )
    regex = f"(?i)(?:{'|'.join(alternatives)})(?:/|$)"
    try:
        re.compile(regex)
    except re.error as error:
        raise BadRequestError(f"cannot use the glob {' or '.join(globs)}: {error.msg}") from error
    return regex


def _expand_exclude_globs(globs: Sequence[str], source_uri: str) -> list[str]:
    """Return `globs` with their variants: relative to `source_uri`, with literal brackets, and in NFC and NFD."""
    source_prefix = source_uri.rstrip("/") + "/"
    variants = [*globs, *(glob[len(source_prefix) - 1 :] for glob in globs if glob.startswith(source_prefix))]
    variants += [re.sub(r"(?<!\\)[\[{]", r"\\\g<0>", glob) for glob in variants]
    # In NFD, a character class would gain the unaccented letter as a member.
    decomposable_globs = [glob for glob in variants if not re.search(r"(?<!\\)\[", glob)]
    variants += [unicodedata.normalize(form, glob) for glob in decomposable_globs for form in ("NFC", "NFD")]
    return list(dict.fromkeys(variants))


def _strip_glob(glob: str) -> str:
    return glob.removeprefix("./").strip("/")


def escape_name(name: str) -> str:
    """Return `name` as a valid corpus path. Different names give different paths.

    Bytes that are not UTF-8 become `\\xNN`, and a component that is empty, `.` or `..` is prefixed with a backslash.
    A backslash that is ambiguous with those escapes becomes `\\x5c`.
    """
    name = re.sub(r"\\(?=x[0-9a-f]{2})|(?<![^/])\\(?=\.{0,2}(?:/|\Z))", r"\\x5c", name)
    name = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return "/".join(f"\\{part}" if part in ("", ".", "..") else part for part in name.split("/"))


def _is_escaping_unnecessary(names: Sequence[str]) -> bool:
    joined = f"/{'/'.join(names)}/"
    return not any(sequence in joined for sequence in ("\\", "//", "/./", "/../")) and (
        joined.isascii() or not re.search("[\ud800-\udfff]", joined)
    )


class SourceReader(ABC):
    """The base class of source connectors. `registry.open_source` selects the subclass for a URI."""

    max_concurrent_fetches = 1

    def __init__(self, uri: str, mount: str, options: SourceOptions) -> None:
        self.uri = uri
        self.mount = mount
        self.options = options
        self._mount_prefix = mount.rstrip("/") + "/"
        self._include_regex = _build_globs_regex(options.include) if options.include else None
        exclude_globs = _expand_exclude_globs(options.exclude, uri)
        self._exclude_regex = _build_globs_regex(exclude_globs) if exclude_globs else None

    @abstractmethod
    def has_entries(self) -> bool:
        """Return whether the source is not empty, without a full listing. Raise if it is missing or denies access."""

    @abstractmethod
    def list_files(self, skipped_locations: Sequence[str], on_batch: ListingCallback | None = None) -> SourceListing:
        """List every file outside `skipped_locations`. Raise instead of returning an incomplete listing."""

    @abstractmethod
    def _read_file(self, key: bytes, version: str) -> bytes:
        """Return the file's bytes. Raise UnreadableError if the failure concerns only this file."""

    def get_known_hashes(self, files: pl.DataFrame) -> pl.Series | None:
        """Return the SHA-256 of each of the listed `files`, or None if that would require reading them."""
        return None

    def fetch_file(self, path: str, key: bytes | None, version: str) -> bytes:
        """Return the bytes of the listed file with this `path`, `key` and `version`."""
        return self._read_file(key or path.removeprefix(self._mount_prefix).encode(), version)

    def _build_table(self, names: Sequence[str], metadata: pl.DataFrame) -> pl.DataFrame:
        """Return listing rows whose paths are still relative to the source.

        In `names`, bytes that are not UTF-8 are surrogates. `metadata` has the columns `version`, a token that changes
        with the content; `size`; `modified`, in microseconds since 1970; and `archived`, true if the file is known to
        be archived.
        """
        paths = names
        keys = pl.lit(None)
        if names and not _is_escaping_unnecessary(names):
            paths = list(map(escape_name, names))
            raw_keys = [
                None if name == path else name.encode(errors="surrogateescape")
                for name, path in zip(names, paths, strict=True)
            ]
            keys = pl.lit(pl.Series(raw_keys, dtype=pl.Binary))
        table = metadata.with_columns(path=pl.Series(paths, dtype=pl.String), key=keys)
        return table.select(_LISTED_SCHEMA.names()).cast(_LISTED_SCHEMA)

    def _collect_listing(
        self, tables: Iterable[pl.DataFrame], on_batch: ListingCallback | None, as_of: datetime | None = None
    ) -> SourceListing:
        is_included = pl.col("path").str.contains(self._include_regex) if self._include_regex else pl.lit(True)
        if self._exclude_regex:
            is_included &= ~pl.col("path").str.contains(self._exclude_regex)
        included_tables = [_LISTED_SCHEMA.to_frame()]
        listed_count = 0
        for table in tables:
            listed_count += table.height
            included_tables.append(table.filter(is_included).with_columns(path=self._mount_prefix + pl.col("path")))
            if on_batch:
                on_batch(included_tables[-1])
        files = pl.concat(included_tables).sort("path")
        return SourceListing(files, listed_count - files.height, as_of)
