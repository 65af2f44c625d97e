"""Page ranking within the top documents, using the part of the query that does not identify the document."""

import re

import numpy as np

from corpuscle.index.bm25 import extract_query_terms, stem_text
from corpuscle.query.search import retrieval
from corpuscle.query.search.candidates import CandidateSet, impute_missing_cosines
from corpuscle.query.search.name_matching import WORD, append_subwords, extract_name_terms, join_adjacent_words
from corpuscle.query.search.query import Scores, SearchQuery, combine_signals, normalize_by_max
from corpuscle.query.search.retrieval import Passage, RankedPassages
from corpuscle.query.sentences import QUERY_SENTENCE_BOUNDARY

PAGE_WEIGHTS = {"cosine": 8.0, "focused_cosine": 5.0, "focused_bm25": 3.0, "mean_cosine": 5.5, "labels": 2.1}
DOCUMENT_SCORE_WEIGHT = 4.3  # the weight of a document's score in the scores of its pages
_OPENING_CHARS = 3000
_MIN_CHUNKS_TO_FOCUS = 3
_MAX_LABEL_PAGES = 30
_MAX_LABEL_CHUNKS_PER_PAGE = 12
_CAPITALISED = re.compile(r"\b[A-Z0-9][^\W_]*")
# A label starts a line and names the text after it: a heading, a clause caption or a table row header.
_LABEL = re.compile(r"(?m)^[#*| \d.]*([A-Z][^|.:\n]{3,80})(?:[|.:]|$)")


def focus_query(query: SearchQuery, best_passage: Passage) -> str:
    """Remove the parts of the query that only identify the document of `best_passage`.

    If some but not all sentences identify the document, those are removed. Otherwise the words of its name are.
    """
    name_terms = set().union(*extract_name_terms(query.context, query.get_catalog_row(best_passage.document_index)))
    opening = query.get_markdown(best_passage.document_index)[:_OPENING_CHARS]
    document_terms = name_terms | set(stem_text(f"{opening} {query.get_passage_text(best_passage)}"))

    def is_identifying(sentence: str) -> bool:
        identifying_terms = document_terms.intersection(stem_text(" ".join(_CAPITALISED.findall(sentence))))
        weights = {term: query.weights.get(term, 0) for term in stem_text(sentence)}
        return sum(weights.get(term, 0) for term in identifying_terms) >= sum(weights.values()) / 2

    sentences = QUERY_SENTENCE_BOUNDARY.split(query.text)
    question_sentences = [sentence for sentence in sentences if not is_identifying(sentence)]
    if 0 < len(question_sentences) < len(sentences):
        return " ".join(question_sentences)
    words = WORD.findall(query.text)
    name_words = {
        word for word in words if not word.islower() and name_terms.intersection(stem_text(append_subwords(word)))
    }
    for (start, end), ngram in join_adjacent_words(words).items():
        if name_terms.intersection(stem_text(ngram)):
            name_words.update(words[start:end])
    remainder = re.sub(r"([^\W_]+)(?:['’]s\b)?", lambda match: "" if match[1] in name_words else match[0], query.text)
    return " ".join(remainder.split()) if name_words and WORD.search(remainder) else query.text


def _score_labels(text: str, weights: dict[str, float]) -> float:
    """Score how completely the query terms in `weights` cover the labels in `text`."""
    total = 0.0
    for label in _LABEL.findall(text):
        terms = extract_query_terms(label)
        if matched_weights := [weights[term] for term in terms if term in weights]:
            total += sum(matched_weights) * (len(matched_weights) / len(terms)) ** 2
    return float(np.log1p(total / 5))


def rank_pages(candidates: CandidateSet, document_scores: Scores) -> RankedPassages:
    """Return the best passage of every page of `candidates`, in descending order of score."""
    query = candidates.query
    chunks = candidates.chunks
    focused_text = query.text
    focused_weights = query.weights
    focused_bm25 = candidates.relative_bm25
    focused_cosines = candidates.cosines
    top_index = int(document_scores.argmax())
    if candidates.ends[top_index] - candidates.starts[top_index] >= _MIN_CHUNKS_TO_FOCUS:
        focused_text = focus_query(query, candidates.find_best_passage(top_index))
        needs_embedding = focused_text != query.text and query.vector is not None
        focused_weights = {
            term: query.weights[term] for term in extract_query_terms(focused_text) if term in query.weights
        }
        # IDF is computed within the top document: a term that occurs throughout it does not distinguish its pages.
        top_document = query.selection.restrict_to_documents([candidates.document_indices[top_index]])
        local_weights = retrieval.compute_term_weights(query.context, list(focused_weights), top_document)
        focused_vector = retrieval.embed_query(query.context, focused_text) if needs_embedding else None
        rescored_chunks = candidates.rescore_chunks(local_weights, focused_vector)
        focused_bm25 = normalize_by_max(rescored_chunks.bm25)
        if needs_embedding:
            focused_cosines = impute_missing_cosines(rescored_chunks.cosine)

    starts = np.flatnonzero(np.diff(chunks.document_index, prepend=-1) | np.diff(chunks.page, prepend=-1))
    ends = np.append(starts[1:], len(focused_bm25))
    # The more of the query identifies the document, the less the full query indicates a page.
    full_query_weight = min(1, len(focused_text) / len(query.text)) ** 2
    chunk_signals = {
        "cosine": full_query_weight * candidates.cosines + (1 - full_query_weight) * focused_cosines,
        "focused_cosine": focused_cosines,
        "focused_bm25": focused_bm25,
    }
    page_signals = {name: np.maximum.reduceat(values, starts) for name, values in chunk_signals.items()}
    page_signals["mean_cosine"] = np.add.reduceat(focused_cosines, starts) / (ends - starts)
    candidate_indices = np.searchsorted(candidates.document_indices, chunks.document_index[starts])
    scores = document_scores[candidate_indices] * DOCUMENT_SCORE_WEIGHT + combine_signals(page_signals, PAGE_WEIGHTS)

    chunk_scores = combine_signals(chunk_signals, PAGE_WEIGHTS)
    for page_index in np.argsort(-scores, kind="stable")[:_MAX_LABEL_PAGES].tolist():
        start = starts[page_index]
        top_chunks = start + np.argsort(-chunk_scores[start : ends[page_index]])[:_MAX_LABEL_CHUNKS_PER_PAGE]
        text = "\n".join(map(query.get_passage_text, candidates.build_passages(top_chunks)))
        scores[page_index] += PAGE_WEIGHTS["labels"] * _score_labels(text, focused_weights)
    best_chunks = np.lexsort((-chunk_scores, np.arange(len(starts)).repeat(ends - starts)))[starts]
    order = np.argsort(-scores, kind="stable")
    passages = candidates.build_passages(best_chunks[order])
    return list(zip(passages, (scores[order] / DOCUMENT_SCORE_WEIGHT).tolist(), strict=True))
