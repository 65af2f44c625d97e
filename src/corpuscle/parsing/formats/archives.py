"""Parses zip, tar and 7z archives, and gzip, bzip2 and xz files."""

import bz2
import gzip
import io
import logging
import lzma
import stat
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any, Self

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.document import ContainerMember, ParsedFile
from corpuscle.parsing.failures import raise_if_host_error
from corpuscle.parsing.formats import notion, slack
from corpuscle.parsing.timestamps import convert_to_utc
from corpuscle.schemas.errors import summarize_error
from corpuscle.schemas.status import Status, UnreadableError

_logger = logging.getLogger(__name__)

_OPENERS: dict[str, Callable[[IO[bytes]], Any]] = {"gz": gzip.open, "bz2": bz2.open, "xz": lzma.open}
_NOT_A_FILE_ERROR = UnreadableError(Status.EXCLUDED, "a link or a device, not a file")
_AES_COMPRESSION_TYPE = 99
_READ_BYTES = 16 * 1024**2


def parse_zip(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse a zip archive. Slack and Notion exports are detected and converted."""
    archive = _ZipReader(data, context)
    names = [entry.filename for entry in archive.entries]
    if slack.is_export(names):
        return ParsedFile("slack", [], members=slack.convert_export(archive.iter_members(slack.get_sort_key)))
    if notion.is_export(names):
        return ParsedFile("notion", [], members=notion.convert_export(names, archive.iter_members(notion.get_sort_key)))
    return ParsedFile(format, [], members=archive.iter_members())


class _ZipReader:
    """Reads zip members within the size limits, decrypting them if necessary."""

    def __init__(self, data: bytes, context: ParseContext) -> None:
        self._context = context
        self._remaining_bytes = context.get_expansion_limit(len(data))
        try:  # macOS and Linux write UTF-8 names without setting the UTF-8 flag
            self._archive: Any = zipfile.ZipFile(io.BytesIO(data), metadata_encoding="utf-8")
        except UnicodeDecodeError as error:
            _logger.debug(
                "zip member names are not UTF-8; retrying with the default encoding (%s)", type(error).__name__
            )
            self._archive = zipfile.ZipFile(io.BytesIO(data))
        if any(entry.compress_type == _AES_COMPRESSION_TYPE for entry in self._archive.infolist()):
            import pyzipper

            self._archive = pyzipper.AESZipFile(io.BytesIO(data))
        self.entries = [entry for entry in self._archive.infolist() if not entry.filename.endswith(("/", "\\"))]
        self._exceeds_expansion_limit = sum(entry.file_size for entry in self.entries) > self._remaining_bytes
        self._password: str | None = None

    def iter_members(self, sort_key: Callable[[str], Any] | None = None) -> Iterator[ContainerMember]:
        """Yield the members, ordered by `sort_key` of their names or else in archive order."""
        for entry in sorted(self.entries, key=lambda entry: sort_key(entry.filename)) if sort_key else self.entries:
            try:
                modified = convert_to_utc(datetime(*entry.date_time))
            except ValueError:
                modified = None
            yield ContainerMember(entry.filename or "unnamed", self._read_entry(entry), modified)

    def _read_entry(self, entry: zipfile.ZipInfo) -> bytes | UnreadableError:
        if stat.S_ISLNK(entry.external_attr >> 16):
            return _NOT_A_FILE_ERROR
        # If the archive exceeds the expansion limit, reject only the members whose own ratio exceeds `max_expansion`.
        entry_limit_bytes = (
            entry.compress_size * self._context.settings.max_expansion
            if self._exceeds_expansion_limit
            else self._remaining_bytes
        )
        if size_error := self._context.check_size_limit(entry.file_size, min(entry_limit_bytes, self._remaining_bytes)):
            return size_error
        self._remaining_bytes -= entry.file_size
        try:
            if not entry.flag_bits & 1:
                return self._archive.open(entry).read(entry.file_size + 1)  # type: ignore[no-any-return]
            if self._password and (data := self._decrypt_entry(entry, self._password)) is not None:
                return data
            return self._context.try_passwords(lambda password: self._decrypt_entry(entry, password))
        except UnreadableError as error:
            return error
        except NotImplementedError as error:
            _logger.debug("zip member uses an unsupported feature (%s)", type(error).__name__)
            return UnreadableError(Status.UNSUPPORTED, summarize_error(error))
        except MemoryError:
            raise
        except Exception as error:
            _logger.debug("cannot read a zip member (%s)", type(error).__name__)
            return UnreadableError(Status.CORRUPT, summarize_error(error))

    def _decrypt_entry(self, entry: zipfile.ZipInfo, password: str) -> bytes | None:
        try:
            data: bytes = self._archive.open(entry, pwd=password.encode()).read(entry.file_size + 1)
        except NotImplementedError, MemoryError:
            raise
        # 1 in 256 wrong passwords passes the header check, and then raises an arbitrary exception
        except Exception as error:
            _logger.debug("a password did not decrypt a zip member (%s)", type(error).__name__)
            return None
        self._password = password
        return data


def parse_tar(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse an uncompressed tar archive."""
    return ParsedFile(
        format, [], members=_iter_tar_members(io.BytesIO(data), context.get_expansion_limit(len(data)), context)
    )


def _iter_tar_members(stream: IO[bytes], remaining_bytes: int, context: ParseContext) -> Iterator[ContainerMember]:
    # By default, tarfile treats a corrupt header as the end of the archive.
    with tarfile.open(fileobj=stream, mode="r|", tarinfo=_StrictTarInfo, errors="backslashreplace") as archive:
        for entry in archive:
            modified = datetime.fromtimestamp(entry.mtime, UTC) if 0 < entry.mtime < 2**33 else None
            if size_error := context.check_size_limit(entry.size, remaining_bytes):
                yield ContainerMember(entry.name, size_error, modified)
                if entry.size > remaining_bytes:
                    raise size_error  # reaching the next member would require decompressing this one
            elif entry.isfile() and (file := archive.extractfile(entry)):
                yield ContainerMember(entry.name, file.read(), modified)
            elif not entry.isdir():
                yield ContainerMember(entry.name, _NOT_A_FILE_ERROR, modified)
            remaining_bytes -= entry.size + tarfile.BLOCKSIZE


class _StrictTarInfo(tarfile.TarInfo):
    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        """Read the next header. Raise UnreadableError if it is invalid or truncated."""
        try:
            return super().fromtarfile(archive)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise UnreadableError(Status.CORRUPT, "a member's header is damaged") from error


def parse_compressed(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse a gzip, bzip2 or xz file as a tar archive, or else as a container with one member."""
    stream = _OPENERS[format](io.BytesIO(data))
    remaining_bytes = context.get_expansion_limit(len(data))
    is_tar = stream.read(262)[257:] == b"ustar"
    stream.seek(0)
    if is_tar:
        return ParsedFile("tar", [], members=_iter_tar_members(stream, remaining_bytes, context))
    decompressed = io.BytesIO()
    while block := stream.read(_READ_BYTES):
        decompressed.write(block)
        if size_error := context.check_size_limit(decompressed.tell(), remaining_bytes):
            raise size_error
    return ParsedFile(format, [], members=[ContainerMember(_read_gzip_name(data), decompressed.getvalue())])


def _read_gzip_name(data: bytes) -> str:
    """Return the file name in the gzip header, or "" if there is none."""
    if not data.startswith(b"\x1f\x8b") or not data[3] & gzip.FNAME:
        return ""
    start = 12 + int.from_bytes(data[10:12], "little") if data[3] & gzip.FEXTRA else 10
    return data[start : data.index(b"\0", start)].decode(errors="replace").rpartition("/")[2]


def parse_7z(data: bytes, format: str, context: ParseContext) -> ParsedFile:
    """Parse a 7z archive."""
    return ParsedFile(format, [], members=_iter_7z_members(data, context))


def _iter_7z_members(data: bytes, context: ParseContext) -> Iterator[ContainerMember]:
    """Yield the members of a 7z archive.

    They are compressed as one stream, so all are extracted to disk first, to numbered files and never to their own
    names.
    """
    import py7zr

    with tempfile.TemporaryDirectory(prefix="corpuscle-") as directory:

        def extract_all(password: str | None) -> list[tuple[Any, Path]]:
            with py7zr.SevenZipFile(io.BytesIO(data), password=password) as archive:
                if password is None and archive.needs_password():
                    raise py7zr.PasswordRequired
                entries = [entry for entry in archive.list() if not entry.is_directory]
                if sum(entry.uncompressed for entry in entries) > context.get_expansion_limit(len(data)):
                    raise context.build_too_large_error("max_expansion")
                spool = _MemberFileFactory(Path(tempfile.mkdtemp(dir=directory)))
                archive.extractall(factory=spool)
            spool.close()
            return list(zip([entry for entry in entries if not entry.is_symlink], spool.paths, strict=True))

        def try_password(password: str) -> list[tuple[Any, Path]] | None:
            try:
                return extract_all(password)
            except UnreadableError, MemoryError:
                raise
            except Exception as error:  # 7z has no password check: a wrong password yields corrupt data
                _logger.debug("a password did not decrypt a 7z archive (%s)", type(error).__name__)
                raise_if_host_error(error)
                return None

        try:
            extracted = extract_all(None)
        except py7zr.PasswordRequired:
            extracted = context.try_passwords(try_password)
        for entry, path in extracted:
            size_error = context.check_size_limit(entry.uncompressed, entry.uncompressed)
            yield ContainerMember(entry.filename, size_error or path.read_bytes(), convert_to_utc(entry.creationtime))


class _MemberFileFactory:
    """A py7zr writer factory that writes each member to a numbered file in `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._current_file: IO[bytes] = io.BytesIO()
        self.paths: list[Path] = []

    def create(self, filename: str) -> IO[bytes]:
        """Open the file for the next member. `filename` is ignored."""
        self.close()
        self.paths.append(self._directory / str(len(self.paths)))
        self._current_file = self.paths[-1].open("w+b")
        return self._current_file

    def close(self) -> None:
        """Close the current member's file."""
        self._current_file.close()
