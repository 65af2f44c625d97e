"""Settings of the local cache."""

import os
from pathlib import Path

from pydantic import BaseModel, ByteSize, Field


class CacheSettings(BaseModel):
    """Cache settings."""

    cache_dir: Path | None = Field(
        None,
        description="The directory of the local cache. If unset, `corpuscle` under `XDG_CACHE_HOME` or `~/.cache`.",
    )
    cache_size: ByteSize = Field(
        ByteSize(20 * 10**9),
        gt=0,
        description="The size limit of the cache, for all corpora together. Models do not count toward it.",
    )

    @property
    def cache_directory(self) -> Path:
        """The cache directory, resolved on each access so that each cluster node uses its own home directory."""
        default_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "corpuscle"
        return (self.cache_dir or default_directory).expanduser()
