"""The search query, with the cached values and score helpers that all ranking stages share."""

import re
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from corpuscle.index.bm25 import extract_query_terms
from corpuscle.query.catalog.stored_rows import NO_DOCUMENT
from corpuscle.query.context import FileSelection
from corpuscle.query.search import retrieval
from corpuscle.query.search.retrieval import Passage

SearchMode = Literal["hybrid", "keyword", "semantic", "names"]
ResultUnit = Literal["document", "page"]
Vector = NDArray[np.float32]
Scores = NDArray[np.floating]
Signals = dict[str, Scores]


# Documents rarely contain questions, so these words would get a misleadingly high IDF. Upper-case forms are not
# matched, because they may be names (WHO).
_QUESTION_WORDS = re.compile(
    r"\b(?:[Ww]h(?:at|ich|o|om|ose|en|ere|y|ether)|[Hh]ow|[Dd]o(?:es)?|[Dd]id|[Hh]a(?:s|ve|d)|[Ww](?:as|ere)|been|"
    r"[Cc]an|[CcWw]ould|[Ss]hould|[Aa]ny(?:one)?|about|from|[Pp]lease|me|my|you|your|we|our)\b|(?<=\w)['’]s\b"
)


def extract_content_terms(text: str) -> list[str]:
    """Return the stems of `text` without question words and possessive endings, or all stems if none remain."""
    return extract_query_terms(_QUESTION_WORDS.sub(" ", text)) or extract_query_terms(text)


class SearchQuery:
    """A query over a file selection. It caches the term weights, the vector and the texts that ranking reads."""

    def __init__(self, selection: FileSelection, text: str, with_vectors: bool) -> None:
        self.selection = selection
        self.context = selection.context
        self.text = text
        self._with_vectors = with_vectors
        self._catalog_rows: dict[int, int] = {}
        self._markdown_cache = {NO_DOCUMENT: ""}

    @cached_property
    def weights(self) -> dict[str, float]:
        """The IDF of each content term."""
        return retrieval.compute_term_weights(self.context, extract_content_terms(self.text))

    @cached_property
    def vector(self) -> Vector | None:
        """The query embedding, or None if the search uses no vectors."""
        return retrieval.embed_query(self.context, self.text) if self._with_vectors else None

    def get_catalog_row(self, document_index: int) -> int:
        """Return the catalog row of the first selected file whose content is `document_index`."""
        if document_index not in self._catalog_rows:
            self._catalog_rows[document_index] = self.selection.find_document_rows(document_index)[0]
        return self._catalog_rows[document_index]

    def list_selected_documents(self, catalog_rows: list[int]) -> list[int]:
        """Return the document indices of the files in `catalog_rows` that are selected and have text."""
        catalog = self.context.catalog
        selected_rows = np.array(catalog_rows, np.int64)
        selected_rows = selected_rows[self.selection.row_set.contains_rows(selected_rows)]
        has_text = catalog.columns["text_bytes"][selected_rows] > 0
        document_indices: list[int] = catalog.document_indexes[selected_rows[has_text]].tolist()
        return document_indices

    def get_markdown(self, document_index: int) -> str:
        """Return a document's text, reading it at most once per query."""
        if document_index not in self._markdown_cache:
            self._markdown_cache[document_index] = self.context.read_document_text(document_index)
        return self._markdown_cache[document_index]

    def get_passage_text(self, passage: Passage) -> str:
        """Return the text that `passage` spans."""
        return self.get_markdown(passage.document_index)[passage.start : passage.start + passage.length]


def combine_signals(signals: Signals, weights: dict[str, float]) -> Scores:
    """Return the weighted sum of `signals`."""
    total: Scores = np.sum([weights[name] * values for name, values in signals.items()], axis=0)
    return total


def normalize_by_max(scores: Scores) -> Scores:
    """Divide `scores` by their maximum."""
    return scores / max(float(scores.max(initial=0)), 1e-9)
