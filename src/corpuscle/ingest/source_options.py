"""Applies a command's source options to the options persisted in the corpus."""

from collections.abc import Sequence
from dataclasses import dataclass

from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.snapshot import SourceOptions
from corpuscle.storage.locations import normalize_location


@dataclass(frozen=True, kw_only=True)
class SourceOptionChanges:
    """None keeps the persisted value, and an empty value clears it. Globs are added to the persisted globs."""

    include: Sequence[str] | None = None
    exclude: Sequence[str] | None = None
    remove_include: Sequence[str] = ()
    remove_exclude: Sequence[str] = ()
    inventory: str | None = None
    profile: str | None = None

    def check_removals(self, persisted: SourceOptions) -> None:
        """Raise BadRequestError if a glob to remove is not in `persisted`."""
        for option, globs, removed in (
            ("include", persisted.include, self.remove_include),
            ("exclude", persisted.exclude, self.remove_exclude),
        ):
            for glob in _normalize_globs(removed):
                if glob not in globs:
                    known_globs = ", ".join(map(repr, globs)) or "none"
                    raise BadRequestError(f"cannot remove --{option} {glob!r}; the remembered globs are: {known_globs}")

    def apply_changes(self, persisted: SourceOptions) -> SourceOptions:
        """Return `persisted` with these changes."""
        include = _merge_globs(persisted.include, self.include, self.remove_include)
        if persisted.include and not include and self.include is None:
            raise BadRequestError(
                "removing the last --include glob would ingest the whole source; to do that, pass --include ''"
            )
        if self.inventory and not self.inventory.startswith("s3://"):
            raise BadRequestError(f"inventory must have the form s3://bucket/prefix, got {self.inventory}")
        return SourceOptions(
            include=include,
            exclude=_merge_globs(persisted.exclude, self.exclude, self.remove_exclude),
            inventory=persisted.inventory
            if self.inventory is None
            else self.inventory and normalize_location(self.inventory),
            profile=persisted.profile if self.profile is None else self.profile,
        )


def _normalize_globs(globs: Sequence[str]) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs)


def _merge_globs(persisted: Sequence[str], added: Sequence[str] | None, removed: Sequence[str]) -> tuple[str, ...]:
    added_globs = [] if added is None else _normalize_globs(added)
    is_cleared = added is not None and (not added_globs or "" in added_globs)
    retained_globs = [] if is_cleared else [glob for glob in persisted if glob not in _normalize_globs(removed)]
    return tuple(dict.fromkeys(glob for glob in (*retained_globs, *added_globs) if glob))
