"""Recognizes and decodes Markdown notes."""

from corpuscle.schemas.errors import BadRequestError

NOTE_SUFFIXES = (".md", ".markdown")


def decode_note(data: bytes, name: str) -> str:
    """Decode `data` as text, or raise a `BadRequestError` that mentions `name`."""
    from corpuscle.parsing.decoding import NotTextError, decode_input_file

    try:
        return decode_input_file(data)
    except NotTextError as error:
        raise BadRequestError(f"{name} is not text; use upload for other files") from error
