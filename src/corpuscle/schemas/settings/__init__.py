"""Settings, in order of precedence: arguments, CORPUSCLE_* variables, corpuscle.toml."""

import difflib
import os
import tomllib
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.settings.agent import AgentSettings
from corpuscle.schemas.settings.cache import CacheSettings
from corpuscle.schemas.settings.ingest import IngestSettings
from corpuscle.schemas.settings.parsing import ParsingSettings
from corpuscle.schemas.settings.s3 import S3Settings
from corpuscle.schemas.settings.search import SearchSettings
from corpuscle.schemas.settings.service import ServiceSettings
from corpuscle.schemas.settings.team import TeamSettings

_ENV_PREFIX = "CORPUSCLE_"
_CONFIG_FILE = Path("corpuscle.toml")


def _read_config_file(path: Path) -> dict[str, Any]:
    """Return the settings in the TOML file `path`, or none if it does not exist."""
    if not path.is_file():
        return {}
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))  # Windows editors add a BOM, which tomllib rejects
    except OSError as error:
        raise BadRequestError(f"cannot read {path}: {error.strerror}") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:  # not chained: it contains the file's secrets
        raise BadRequestError(f"{path} is not valid UTF-8 TOML: {error}") from None


class Settings(
    CacheSettings,
    S3Settings,
    ParsingSettings,
    IngestSettings,
    SearchSettings,
    AgentSettings,
    ServiceSettings,
    TeamSettings,
    BaseSettings,
):
    """General settings.

    docs/reference/settings.md is generated from the field descriptions of this class and its bases.
    """

    model_config = SettingsConfigDict(env_prefix=_ENV_PREFIX, env_ignore_empty=True, frozen=True)

    corpus: str = Field(
        "./.corpuscle",
        description="The location of the corpus: a local directory or `s3://bucket/prefix`. Flag: `--corpus`.",
    )

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Return the sources of settings, in order of precedence."""
        return init_settings, env_settings, InitSettingsSource(settings_cls, _read_config_file(_CONFIG_FILE))


def format_validation_error(error: ValidationError) -> str:
    """Format `error` on one line, without the input values, which may be secrets."""
    return "; ".join(
        f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}".removeprefix(": ") for detail in error.errors()
    )


def load_settings(**overrides: Any) -> Settings:
    """Load the settings. Each of `overrides` that is not None takes precedence over the environment and the file.

    Raises:
        BadRequestError: A setting is unknown or invalid. The cause is not chained, because it may contain secrets.
    """
    _reject_misspelled_variables()
    try:
        return Settings(**{name: value for name, value in overrides.items() if value is not None})
    except ValidationError as error:
        if unknown_names := [str(detail["loc"][0]) for detail in error.errors() if detail["type"] == "extra_forbidden"]:
            suggestion = _find_closest_setting(unknown_names[0])
            remedy = f"did you mean {suggestion}?" if suggestion else "see docs/reference/settings.md"
            raise BadRequestError(f"there is no setting {unknown_names[0]}; {remedy}") from None
        raise BadRequestError(
            f"bad setting: {format_validation_error(error)}; see docs/reference/settings.md"
        ) from None
    except SettingsError as error:
        raise BadRequestError(f'{error}; write a list or a table as JSON, such as ["a", "b"]') from None


def _find_closest_setting(name: str) -> str | None:
    return next(iter(difflib.get_close_matches(name, Settings.model_fields, 1, 0.8)), None)


def _reject_misspelled_variables() -> None:
    """Raise for a variable that resembles a setting.

    Other unknown variables are allowed, because Kubernetes sets CORPUSCLE_* for any service named corpuscle.
    """
    for variable in os.environ:
        name = variable.removeprefix(_ENV_PREFIX).lower()
        if (
            variable.startswith(_ENV_PREFIX)
            and name not in Settings.model_fields
            and (suggestion := _find_closest_setting(name))
        ):
            raise BadRequestError(f"{variable} is not a setting; did you mean {_ENV_PREFIX}{suggestion.upper()}?")
