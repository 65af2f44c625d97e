"""Reads the passwords to try on encrypted files."""

import logging
from pathlib import Path

from corpuscle.parsing.decoding import NotTextError, decode_input_file
from corpuscle.schemas.errors import BadRequestError

_logger = logging.getLogger(__name__)


def read_passwords(file: Path | None) -> tuple[str, ...]:
    """Read one password per line.

    Surrounding whitespace may be intended or accidental, so both the stripped and the raw line are returned.
    """
    if file is None:
        return ()
    try:
        lines = decode_input_file(file.expanduser().read_bytes()).split("\n")
    except OSError as error:  # The message omits the path and the cause, in case a password was passed as the path.
        raise BadRequestError(
            f"cannot read password_file: {error.strerror}; it must be a text file with one password per line"
        ) from None
    except NotTextError as error:
        raise BadRequestError("password_file is not text; it must contain one password per line") from error
    return tuple(dict.fromkeys(variant for line in lines for variant in (line.strip(), line) if variant.strip()))


def get_password_list_version(file: Path | None) -> str:
    """Return the modification time of `file` as a version string.

    A content hash stored in the corpus would let its readers test password guesses.
    """
    try:
        return str(file.expanduser().stat().st_mtime_ns) if file else "none"
    except OSError as error:
        _logger.debug("cannot stat password_file (%s)", type(error).__name__)
        return "none"
