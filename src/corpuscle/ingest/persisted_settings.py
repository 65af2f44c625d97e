"""Parser settings that are stored per source, so that a run that omits them does not reparse with the defaults."""

from corpuscle.schemas.settings import Settings
from corpuscle.schemas.settings.parsing import ParsingSettings
from corpuscle.schemas.snapshot import SourceRecord

# The excluded fields are machine-specific. A file decrypted with a password stays readable without password_file.
_PERSISTED_FIELDS = ParsingSettings.model_fields.keys() - {
    "docling_models",
    "password_file",
    "parse_seconds",
    "parse_memory_bytes",
}


def merge_parser_settings(settings: Settings, source: SourceRecord | None) -> dict[str, str | int]:
    """Return the persisted settings of `source`, overridden by those set explicitly in `settings`.

    Defaults are not persisted, so that a later release can change them.
    """
    persisted_values = dict(source.parser_settings) if source else {}
    explicit_values = settings.model_dump(include=_PERSISTED_FIELDS & settings.model_fields_set, exclude_none=True)
    if explicit_values.get("ocr", "tesseract") != "tesseract":
        persisted_values.pop("ocr_languages", None)
    return dict(sorted({**persisted_values, **explicit_values}.items()))


def apply_parser_settings(settings: Settings, persisted_values: dict[str, str | int]) -> Settings:
    """Return a copy of `settings` with the validated `persisted_values`."""
    validated = ParsingSettings.model_validate(persisted_values)
    return settings.model_copy(update=validated.model_dump(include=_PERSISTED_FIELDS & persisted_values.keys()))
