"""Dispatches a file to its parser, and validates the members of containers.

To add a format, write a parser in `formats/`, list it in `_PARSERS`, and detect it in `format_detection.py`.
"""

import functools
import logging
import pkgutil
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace

from corpuscle.parsing.context import ParseContext
from corpuscle.parsing.decoding import NotTextError
from corpuscle.parsing.document import ContainerMember, PageText, ParsedFile, format_name_list
from corpuscle.parsing.failures import OUT_OF_MEMORY, is_out_of_memory, raise_if_host_error
from corpuscle.parsing.format_detection import build_not_text_error, detect_format, get_suffix
from corpuscle.schemas.errors import CorpuscleError, NotFoundError, summarize_error
from corpuscle.schemas.status import Status, UnreadableError
from corpuscle.utils.formatting import format_count

_logger = logging.getLogger(__name__)

Parser = Callable[[bytes, str, ParseContext], ParsedFile]  # (data, format, context)

# Parser function -> formats. Modules are imported on first use, because some take seconds to import.
_PARSERS = {
    "corpuscle.parsing.formats.text.parse_text": "text",
    "corpuscle.parsing.formats.text.parse_markdown": "markdown",
    "corpuscle.parsing.formats.html_pages.parse_html": "html",
    "corpuscle.parsing.formats.text.parse_json": "json",
    "corpuscle.parsing.formats.xml_files.parse_xml": "xml",
    "corpuscle.parsing.formats.tables.parse_csv": "csv sheet",
    "corpuscle.parsing.formats.office.workbooks.parse_workbook": "xlsx xlsb xls ods",
    "corpuscle.parsing.formats.pdf.parser.parse_pdf": "pdf",
    "corpuscle.parsing.formats.images.parse_image": "image",
    "corpuscle.parsing.formats.office.docling_formats.parse_package": "docx pptx odt odp epub",
    "corpuscle.parsing.formats.office.docling_formats.parse_markup": "asciidoc latex calendar boxnote jats uspto",
    "corpuscle.parsing.formats.office.docling_formats.parse_iwork": "pages keynote numbers",
    "corpuscle.parsing.formats.office.legacy.parse_legacy": "doc ppt rtf",
    "corpuscle.parsing.formats.office.ole.parse_ole": "ole",
    "corpuscle.parsing.formats.mail.mime.parse_mail": "eml",
    "corpuscle.parsing.formats.mail.mime.parse_mbox": "mbox",
    "corpuscle.parsing.formats.mail.outlook.parse_msg": "msg",
    "corpuscle.parsing.formats.mail.outlook.parse_pst": "pst",
    "corpuscle.parsing.formats.mail.outlook.parse_tnef": "tnef",
    "corpuscle.parsing.formats.load_files.parse_dat": "dat",
    "corpuscle.parsing.formats.load_files.parse_opt": "opt",
    "corpuscle.parsing.formats.load_files.parse_record": "record",
    "corpuscle.parsing.formats.archives.parse_zip": "zip",
    "corpuscle.parsing.formats.archives.parse_tar": "tar",
    "corpuscle.parsing.formats.archives.parse_compressed": "gz bz2 xz",
    "corpuscle.parsing.formats.archives.parse_7z": "7z",
}
_PAGE_READERS = {
    "pdf": "corpuscle.parsing.formats.pdf.parser.read_pages",
    "image": "corpuscle.parsing.formats.images.read_pages",
}
_COMPRESSED_FORMATS = ("gz", "bz2", "xz")
_ENCRYPTABLE_OFFICE_FORMATS = ("locked-office", "doc", "xls", "ppt")
_MAX_TEXT_CHARS = 500_000_000
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


def _import_function(function: str) -> Callable[..., object]:
    return pkgutil.resolve_name(function)  # type: ignore[no-any-return]


@functools.cache
def get_parser(format: str) -> Parser:
    """Import and return the parser for `format`. Raise UnreadableError if there is none."""
    for function, formats in _PARSERS.items():
        if format in formats.split():
            return _import_function(function)  # type: ignore[return-value]
    raise UnreadableError(Status.UNSUPPORTED, f"no parser for {format} files")


def parse_file(data: bytes, name: str, context: ParseContext | None = None, format: str | None = None) -> ParsedFile:
    """Parse `data`. A bad file never raises: the result's `status` and `reason` describe the failure."""
    context = context or ParseContext()
    context.encoding_warning = None
    try:
        if not data:
            raise UnreadableError(Status.EMPTY, "no bytes")
        format = format or detect_format(data, name)
        if format in _ENCRYPTABLE_OFFICE_FORMATS:
            from corpuscle.parsing.formats.office.ole import decrypt_office_file

            data = decrypt_office_file(data, context)
            format = detect_format(data, name)
        parsed = get_parser(format)(data, format, context)
        if context.encoding_warning:
            parsed.mark_partial(context.encoding_warning)
        if sum(map(len, parsed.pages)) > _MAX_TEXT_CHARS:
            raise UnreadableError(Status.TOO_LARGE, f"over {_MAX_TEXT_CHARS:,} characters of text")
    except NotTextError:
        _logger.debug("a file of %d bytes is neither text nor a known format", len(data))
        unreadable = build_not_text_error(name)
        return ParsedFile(get_suffix(name), [], unreadable.status, unreadable.reason)
    except BaseException as error:
        _logger.debug("cannot parse a file of format %s (%s)", format, type(error).__name__)
        unreadable = classify_error(error)
        return ParsedFile(format or get_suffix(name), [], unreadable.status, unreadable.reason)
    if parsed.members:
        parsed.members = _track_members(parsed, parsed.members, name)
    else:
        parsed.finalize_status(has_members=False)
    return parsed


def read_pages(data: bytes, format: str, numbers: list[int], context: ParseContext) -> dict[int, PageText]:
    """Read the pages that `parse_file` deferred, keyed by page number."""
    try:
        return _import_function(_PAGE_READERS[format])(data, numbers, context)  # type: ignore[return-value]
    except BaseException as error:
        _logger.debug("cannot read deferred pages of a %s file (%s)", format, type(error).__name__)
        return dict.fromkeys(numbers, PageText("", failure_reason=classify_error(error).reason))


def classify_error(error: BaseException) -> UnreadableError:
    """Convert a parser's exception to an UnreadableError. Raise instead if the host, not the file, caused it."""
    if isinstance(error, UnreadableError):
        return error
    # A panic in a Rust library arrives as a bare BaseException.
    if isinstance(error, ImportError | CorpuscleError | KeyboardInterrupt | SystemExit | GeneratorExit):
        raise error
    raise_if_host_error(error)
    if is_out_of_memory(error):
        return UnreadableError(Status.FAILED, OUT_OF_MEMORY)
    return UnreadableError(Status.CORRUPT, summarize_error(error))


def _track_members(
    parsed: ParsedFile, members: Iterable[ContainerMember], container_name: str
) -> Iterator[ContainerMember]:
    """Yield `members` with unique names. After the last, record any unreadable members in the status of `parsed`."""
    allocator = _MemberPathAllocator()
    member_count = 0
    unreadable_members: list[tuple[str, UnreadableError]] = []
    failure = None
    try:
        for member in members:
            requested_name = member.name or _build_default_member_name(container_name)
            name = allocator.allocate_path(requested_name, member.parent_name)
            member_count += 1
            if isinstance(member.data, UnreadableError) and member.data.status != Status.EXCLUDED:
                unreadable_members.append((name, member.data))
            yield member._replace(name=name)
    except BaseException as error:
        _logger.debug("stopped reading the members of a %s file (%s)", parsed.format, type(error).__name__)
        failure = classify_error(error)
    has_text = any(parsed.pages) or bool(parsed.deferred)
    cause = failure or (unreadable_members[0][1] if unreadable_members else None)
    if cause and len(unreadable_members) == member_count and not has_text:
        parsed.status = cause.status
        parsed.reason = cause.reason
        return
    if unreadable_members:
        parsed.mark_partial(f"members not read: {format_name_list([name for name, _ in unreadable_members])}")
    if failure:
        parsed.mark_partial(f"unreadable after {format_count(member_count, 'member')}: {failure.reason}")
    if member_count and not parsed.pages:
        parsed.pages = [f"{parsed.format} with {format_count(member_count, 'member')}"]
    parsed.finalize_status(has_members=member_count > 0)


def _build_default_member_name(container_name: str) -> str:
    """Build the member name for a compressed file that stores none.

    Identical files share their members, so using one copy's name would expose it under the paths of the others.
    """
    suffix = get_suffix(container_name.rpartition("/")[2].rpartition(".")[0])
    return f"content.{suffix}" if re.fullmatch(r"[a-z][a-z0-9]{0,7}", suffix) else "content"


class _MemberPathAllocator:
    """Converts member names to valid, unique paths. No path is both a file and a directory."""

    def __init__(self) -> None:
        self._files: set[str] = set()
        self._directories: set[str] = set()
        self._copy_counts: dict[str, int] = {}

    def allocate_path(self, requested_name: str, parent_name: str | None) -> str:
        """Reserve and return a unique path for `requested_name`."""
        parts = _CONTROL_CHARACTERS.sub("_", requested_name).replace("\\", "/").split("/")
        *directories, name = ["__" if part == ".." else part for part in parts if part not in ("", ".")] or ["unnamed"]
        path = ""
        for directory in directories:
            path += directory
            while parent_name is None and path in self._files:
                path += " (folder)"
            self._directories.add(path)
            path += "/"
        stem, dot, suffix = name.rpartition(".") if "." in name[1:] else (name, "", "")
        unique_path = base_path = path + name
        while unique_path in self._files or unique_path in self._directories:
            self._copy_counts[base_path] = self._copy_counts.get(base_path, 1) + 1
            unique_path = f"{path}{stem} ({self._copy_counts[base_path]}){dot}{suffix}"
        self._files.add(unique_path)
        return unique_path


def extract_members(
    data: bytes, path: str, member_paths: Collection[str], context: ParseContext | None = None
) -> dict[str, bytes]:
    """Return the bytes of `member_paths`, at any depth in the container at `path`. Each container is parsed once."""
    context = context or ParseContext()
    context = replace(context, settings=context.settings.model_copy(update={"ocr": "off", "pdf_mode": "fast"}))
    paths = set(member_paths)
    ancestor_paths = {member[:index] for member in paths for index in range(len(member)) if member[index] == "/"}
    data_by_path: dict[str, bytes] = {}

    def collect_members(data: bytes, path: str, format: str | None) -> None:
        if path in paths:
            data_by_path[path] = data
        if path not in ancestor_paths:
            return
        parsed = parse_file(data, path, context, format)
        for member in parsed.members:
            if len(data_by_path) == len(paths):
                return
            member_path = f"{path}/{member.name}"
            if parsed.format in _COMPRESSED_FORMATS:  # the suffix of its only member may come from another copy's name
                member_path = next(
                    candidate for candidate in (*paths, *ancestor_paths) if candidate.rpartition("/")[0] == path
                )
            if isinstance(member.data, bytes):
                collect_members(member.data, member_path, member.format)

    collect_members(data, path, None)
    if missing_paths := sorted(paths - data_by_path.keys()):
        raise NotFoundError(
            f"cannot extract {format_name_list(missing_paths)} from {path}; if it is encrypted, set password_file"
        )
    return data_by_path
