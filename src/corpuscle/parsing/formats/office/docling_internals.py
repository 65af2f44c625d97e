"""Every use of Docling's private names; check them when upgrading Docling."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from docling.datamodel.document import InputDocument


def get_backend(document: InputDocument) -> Any:
    """Return the backend that `document` opened. The public `DocumentConverter` would import every pipeline."""
    return document._backend
