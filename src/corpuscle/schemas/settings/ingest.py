"""Settings of ingest and maintenance."""

from pydantic import BaseModel, Field


class IngestSettings(BaseModel):
    """Ingest and maintenance settings."""

    embedder: str | None = Field(
        None,
        description="A sentence-transformers model, by name or directory. Its revision is recorded. If unset, the "
        "corpus's current embedder, which at first is `sentence-transformers/all-MiniLM-L6-v2`. Flag: "
        "`--embedder`.",
    )
    document_prefix: str | None = Field(
        None,
        description="Text to prepend to each chunk when it is embedded. Changing it embeds everything again. If "
        "unset, the model's own prefix.",
    )
    cluster_gpus: int | None = Field(
        None,
        ge=0,
        description="How many GPUs an autoscaling cluster can provide. 0 keeps the work on CPUs. If unset, the GPUs "
        "that are running.",
    )
    cluster_wait_seconds: float = Field(1800, gt=0, description="How long to wait for a cluster's first CPU or GPU.")
    max_failed_files: int = Field(
        10,
        ge=0,
        description="A run fails if a source's failed files exceed both this count and `max_failed_share`. "
        "`--max-failed N` sets the limit to exactly N.",
    )
    max_failed_share: float = Field(
        0.02,
        ge=0,
        le=1,
        description="A run fails if a source's failed files exceed both this fraction of its files and "
        "`max_failed_files`.",
    )
    max_small_segments: int = Field(
        8, ge=2, description="A refresh compacts the corpus when it has more small segments than this."
    )
    keep_days: float = Field(
        7, ge=0, le=36_500, description="How many days `gc` keeps a snapshot after the next one superseded it."
    )
    keep_answers_days: float | None = Field(
        None,
        ge=0,
        le=36_500,
        description="`gc` deletes saved answers older than this many days, unless there is a hold. If unset, they are "
        "kept forever.",
    )
