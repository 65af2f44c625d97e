"""A linear classifier over words and vectors, trained on the model's verdicts to rank the unread chunks."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression

from corpuscle.review.scan.windows import ScanWindows

_WORD_FEATURES = 2**18
_MAX_EXAMPLES_PER_CLASS = 2000
_PRESUMED_NEGATIVES = 300


class ActiveLearningRanker:
    def __init__(self, windows: ScanWindows, search_scores: NDArray[np.float32], seed: int) -> None:
        self._windows = windows
        self._seed = seed
        # Search scores are the prior. Its weight in `score_chunks` decreases as relevant chunks accumulate.
        self._prior: NDArray[np.float32] = np.log1p(search_scores * 1e4)  # exactly 0 where search found nothing
        self._prior /= self._prior.std() or 1
        vectorizer = HashingVectorizer(n_features=_WORD_FEATURES, alternate_sign=False, norm=None, dtype=np.float32)
        word_counts = vectorizer.transform(windows.iterate_chunk_texts())
        self._word_features = TfidfTransformer(sublinear_tf=True).fit(word_counts).transform(word_counts, copy=False)

    def score_chunks(
        self, relevant_chunks: NDArray[np.int64], skipped_chunks: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        """Return a score per chunk, trained on the chunks that contain a quote and those in skipped windows."""
        rng = np.random.default_rng(self._seed)
        relevant_chunks, skipped_chunks = (
            rng.permutation(chunks)[:_MAX_EXAMPLES_PER_CLASS] for chunks in (relevant_chunks, skipped_chunks)
        )
        # Most chunks are not relevant, so random negatives teach the classifier which features are merely common.
        rows = np.unique(
            np.concatenate([relevant_chunks, skipped_chunks, rng.integers(len(self._prior), size=_PRESUMED_NEGATIVES)])
        )
        labels = np.isin(rows, relevant_chunks)
        if labels.all() or not labels.any():
            return self._prior
        used_columns = np.unique(
            self._word_features[rows].indices
        )  # the solver's time is proportional to the column count
        features = [
            self._word_features[rows][:, used_columns],
            *([self._windows.get_vectors(rows)] if self._windows.has_vectors else []),
        ]
        model = LogisticRegression(alpha=1 / 3, class_weight="balanced", tol=1e-3)
        weights = model.fit(sparse.hstack(features, format="csr"), labels).coef_[0].astype(np.float32)
        word_weights = np.zeros(_WORD_FEATURES, np.float32)
        word_weights[used_columns] = weights[: len(used_columns)]
        scores: NDArray[np.float32] = self._word_features @ word_weights
        if self._windows.has_vectors:
            scores += self._windows.compute_dot_products(weights[len(used_columns) :])
        scores /= scores.std() or 1
        return scores + self._prior * np.float32(3 / (3 + len(relevant_chunks)))
