"""The per-file input to a parser, which also records the settings that the result depends on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from corpuscle.schemas.settings.parsing import ParsingSettings
from corpuscle.schemas.status import Status, UnreadableError

Dependency = Literal["pdf", "ocr", "passwords", "limits", "code_page", "date_order"]

_ALWAYS_ALLOWED_BYTES = 500_000_000  # any file may expand to this size, regardless of max_expansion


@dataclass
class ParseContext:
    """Settings and mutable state for parsing one file."""

    settings: ParsingSettings = field(default_factory=ParsingSettings)
    passwords: Sequence[str] = field(default=(), repr=False)
    reset_timeout: Callable[[], None] = lambda: None  # called after each slow step
    may_defer: bool = False  # whether pages may be deferred to other workers
    has_remote_gpu: bool = False
    gpu: bool = False
    depends_on: set[Dependency] = field(default_factory=set)
    encoding_warning: str | None = None  # why the text may have been decoded incorrectly

    def try_passwords[Opened](self, try_password: Callable[[str], Opened | None]) -> Opened:
        """Return the result of `try_password` for the first correct password. It must return None for a wrong one."""
        for password in self.passwords:
            if (result := try_password(password)) is not None:
                return result
            self.reset_timeout()
        self.depends_on.add("passwords")
        raise UnreadableError(
            Status.ENCRYPTED, "no password in the list opens it" if self.passwords else "needs a password"
        )

    def get_expansion_limit(self, compressed_bytes: int) -> int:
        """Return the maximum uncompressed size, in bytes, for an input of `compressed_bytes`."""
        return max(_ALWAYS_ALLOWED_BYTES, compressed_bytes * self.settings.max_expansion)

    def build_too_large_error(self, setting: str) -> UnreadableError:
        """Build the error for exceeding `setting`, and record that the result depends on the limits."""
        self.depends_on.add("limits")
        return UnreadableError(Status.TOO_LARGE, f"over {setting} ({getattr(self.settings, setting):,})")

    def check_size_limit(self, member_bytes: int, remaining_bytes: int) -> UnreadableError | None:
        """Return an error if `member_bytes` exceeds `remaining_bytes` or `max_file_bytes`, and otherwise None."""
        if member_bytes > remaining_bytes:
            return self.build_too_large_error("max_expansion")
        return self.build_too_large_error("max_file_bytes") if member_bytes > self.settings.max_file_bytes else None
