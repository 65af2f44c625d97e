import math
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpuscle import Corpus
from corpuscle.index import bm25
from corpuscle.index.row_sets import RowSet
from corpuscle.query.search import retrieval
from tests.support.files import write_tree
from tests.support.inline import run_ingest

VOCABULARY = [f"w{n}" for n in range(60)]


def generate_text(rng, max_words):
    return " ".join(rng.choices(VOCABULARY, [1 / n for n in range(1, 61)], k=rng.randint(1, max_words)))


def get_scores(view, query):
    ranked = retrieval.search_bm25(view.select_files(), retrieval.compute_text_weights(view, query), 1000)
    return {(view.read_document_text(passage.document_index), passage.start): score for passage, score in ranked}


def test_scores_do_not_depend_on_segmentation(tmp_path):
    rng = random.Random(0)
    docs = tmp_path / "docs"
    incremental_corpus = Corpus(tmp_path / "steps")
    single_segment_corpus = Corpus(tmp_path / "once")
    for step, max_words in enumerate([5, 220, 40]):  # each step also replaces some earlier files
        run_ingest(
            incremental_corpus,
            write_tree(docs, {f"{n + 15 * step}.txt": generate_text(rng, max_words) for n in range(20)}),
            vectors=False,
        )
    run_ingest(single_segment_corpus, docs, vectors=False)
    assert (len(incremental_corpus.view().segments), len(single_segment_corpus.view().segments)) == (3, 1)
    for query in ("w0", "w3 w17", "w1 w2 w40 w59"):
        assert get_scores(incremental_corpus.view(), query) == pytest.approx(
            get_scores(single_segment_corpus.view(), query), abs=2e-4
        )


@pytest.fixture(scope="module")
def index_with_scores(tmp_path_factory):
    rng = random.Random(1)
    texts = [generate_text(rng, 30) for _ in range(9000)]  # tantivy rounds lengths above 40
    weights = {"w2": 0.7, "w30": 2.5}
    length_norms = [1.2 * (0.25 + 0.75 * len(chunk_text.split()) / bm25.AVERAGE_CHUNK_WORDS) for chunk_text in texts]
    counts = [Counter(chunk_text.split()) for chunk_text in texts]
    expected_scores = [
        sum(weight * 2.2 * term_counts[term] / (term_counts[term] + length_norm) for term, weight in weights.items())
        for term_counts, length_norm in zip(counts, length_norms, strict=True)
    ]
    index = bm25._write_index(texts, bm25.AVERAGE_CHUNK_WORDS, tmp_path_factory.mktemp("index"))
    return bm25.PassageIndex(index), weights, np.array(expected_scores), counts


@given(st.integers(0, 8999), st.integers(1, 9000), st.sampled_from([1, 0.9, 0.3, 0.01]))
def test_search_of_any_row_set_equals_the_bm25_formula(index_with_scores, start, length, fraction):
    index, weights, expected_scores, counts = index_with_scores
    mask = np.zeros(9000, np.bool_)
    mask[start : start + length] = (np.random.default_rng(start).random(9000) < fraction)[start : start + length]
    rows, actual_scores = index.search_rows(weights, RowSet.from_mask(mask), 10)
    assert mask[rows].all()
    assert actual_scores == pytest.approx(expected_scores[rows], abs=2e-4)
    assert actual_scores == pytest.approx(np.sort(expected_scores[mask & (expected_scores > 0)])[::-1][:10], abs=2e-4)
    allowed = np.flatnonzero(mask)
    assert index.score_rows(weights, allowed[:300]) == pytest.approx(expected_scores[allowed[:300]], abs=2e-4)
    assert index.count_document_frequencies(["w2"], RowSet.from_mask(mask)) == [
        len(allowed),
        sum("w2" in counts[row] for row in allowed),
    ]


def test_candidates_from_rare_terms_are_scored_by_all_terms(view_of, monkeypatch):
    rng = random.Random(2)
    view = view_of({f"{n}.txt": generate_text(rng, 40) for n in range(300)})
    weights = retrieval.compute_text_weights(view, "w0 w1 w2 w9 w11 w14")
    exact = dict(retrieval.search_bm25(view.select_files(), weights, 5))
    monkeypatch.setattr(retrieval, "_MAX_POSTINGS", 0)
    assert len(retrieval._prune_common_terms(view.select_files(), weights)) < len(weights)
    pruned = dict(retrieval.search_bm25(view.select_files(), weights, 5))
    assert pruned.keys() == exact.keys() and all(
        math.isclose(pruned[passage], exact[passage], abs_tol=2e-4) for passage in exact
    )
