"""Splits the readable contents of a selection into the windows that the model classifies."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

from corpuscle.query.context import FileSelection
from corpuscle.query.search import retrieval
from corpuscle.query.search.rank_fusion import compute_reciprocal_ranks

WINDOW_CHARS = 3000  # a window can exceed this by one chunk
_MAX_BM25_HITS = 20_000
_VECTOR_BATCH_SIZE = 65_536


class ScanWindows:
    """Contents, windows and chunks, indexed in one order: each content or window is a contiguous range of chunks."""

    def __init__(self, selection: FileSelection) -> None:
        self.selection = selection
        self._segment_rows = [
            (offset, segment, np.flatnonzero(mask)) for offset, segment, mask in selection.chunk_masks
        ]
        empty = pl.DataFrame(schema={"document": pl.Int64, "start": pl.Int64, "end": pl.Int64})
        spans = pl.col("start"), (pl.col("start") + pl.col("length")).alias("end")
        chunks = pl.concat(
            [
                empty,
                *(
                    segment.chunks[rows].select(pl.col("document").cast(pl.Int64) + offset, *spans)
                    for offset, segment, rows in self._segment_rows
                ),
            ]
        )
        self.chunks = chunks.with_columns(
            content=pl.col("document").rle_id(), window=pl.struct("document", pl.col("start") // WINDOW_CHARS).rle_id()
        )
        windows = self.chunks.group_by("window", maintain_order=True).agg(
            pl.col("content", "start").first(), pl.col("end").last()
        )
        self.window_of_chunk = self.chunks["window"].to_numpy()
        self.content_of_window = windows["content"].to_numpy()
        self.spans = windows.select("start", "end").to_numpy()
        files = selection.files.select("document", "content_id").with_columns(row=pl.Series(selection.rows))
        self.contents = (
            self.chunks.select(pl.col("document").unique(maintain_order=True))
            .join(files.unique("document", keep="first"), on="document", maintain_order="left")
            .select("content_id", "row")
        )
        self.first_chunks = self.window_of_chunk.searchsorted(np.arange(len(self.spans) + 1))
        self.first_windows = self.content_of_window.searchsorted(np.arange(self.contents.height + 1))

    def get_content_windows(self, content: int) -> NDArray[np.int64]:
        """Return the window indexes of `content`."""
        return np.arange(self.first_windows[content], self.first_windows[content + 1])

    def compute_window_scores(self, scores: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the maximum of the chunk `scores` in each window."""
        return np.maximum.reduceat(scores, self.first_chunks[:-1]) if len(scores) else scores

    def rank_contents(self, window_scores: NDArray[np.float32]) -> NDArray[np.intp]:
        """Return the content indexes by descending maximum of `window_scores`."""
        content_scores = (
            np.maximum.reduceat(window_scores, self.first_windows[:-1]) if len(window_scores) else window_scores
        )
        return np.argsort(-content_scores, kind="stable")

    def iterate_chunk_texts(self) -> Iterator[str]:
        """Yield the text of each chunk, in index order."""
        for _, segment, rows in self._segment_rows:
            current_index = -1
            markdown = ""
            for document_index, start, length in segment.chunks[rows].select("document", "start", "length").iter_rows():
                if document_index != current_index:
                    current_index = document_index
                    markdown = segment.texts[document_index]
                yield markdown[start : start + length]

    @property
    def has_vectors(self) -> bool:
        return bool(self._segment_rows) and all(segment.manifest.vectors for _, segment, _ in self._segment_rows)

    def get_vectors(self, chunks: NDArray[np.int64]) -> NDArray[np.float32]:
        """Return the vectors of `chunks`, which must be in ascending order."""
        blocks = []
        offset = 0
        for _, segment, rows in self._segment_rows:
            blocks.append(segment.vectors[rows[chunks[(chunks >= offset) & (chunks < offset + len(rows))] - offset]])
            offset += len(rows)
        return np.concatenate(blocks).astype(np.float32)

    def compute_dot_products(self, vector: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the dot product of each chunk's vector with `vector`."""
        chunks = np.arange(self.chunks.height)
        return np.concatenate(
            [
                self.get_vectors(chunks[index : index + _VECTOR_BATCH_SIZE]) @ vector
                for index in chunks[::_VECTOR_BATCH_SIZE]
            ]
        )

    def search_chunks(self, query: str) -> NDArray[np.float32]:
        """Return a score per chunk: the reciprocal rank fusion of BM25 and vector search for `query`."""
        context = self.selection.context
        hits = retrieval.search_bm25(self.selection, retrieval.compute_text_weights(context, query), _MAX_BM25_HITS)
        hit_scores = compute_reciprocal_ranks(len(hits), first_rank=0).tolist()
        hit_table = pl.DataFrame(
            [(passage.document_index, passage.start, hit_scores[index]) for index, (passage, _) in enumerate(hits)],
            {"document": pl.Int64, "start": pl.Int64, "score": pl.Float32},
            orient="row",
        )
        joined = self.chunks.join(hit_table, on=["document", "start"], how="left", maintain_order="left")
        scores = joined["score"].fill_null(0).to_numpy(writable=True)
        if self.has_vectors:
            nearest_first = np.argsort(-self.compute_dot_products(retrieval.embed_query(context, query)), kind="stable")
            scores[nearest_first] += compute_reciprocal_ranks(len(scores), first_rank=0)
        return scores
