"""Settings of search."""

from pydantic import BaseModel, Field

DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


class SearchSettings(BaseModel):
    """Search settings."""

    query_prefix: str | None = Field(
        None, description="Text to prepend to a query when it is embedded. If unset, the model's own prefix."
    )
    reranker: str = Field(
        DEFAULT_RERANKER,
        description="The model for `--cross-encoder` and for selecting a small chat model's evidence: a Hugging Face "
        "name or a directory.",
    )
