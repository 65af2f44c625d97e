"""Finds the documents in which each of many terms occurs. Each text is tokenized once for all terms."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl

from corpuscle.discovery.terms.index_prefilter import IndexPrefilter, is_decided_by_index
from corpuscle.discovery.terms.spans import IndexArray, TokenizedTexts
from corpuscle.discovery.terms.syntax_tree import TermNode
from corpuscle.discovery.terms.tokens import split_by_size
from corpuscle.query.context import QueryContext
from corpuscle.query.segments.shards import SegmentPart

_BYTES_PER_BATCH = 24_000_000
_NO_INDICES = np.zeros(0, np.int64)


def find_occurrences(
    context: QueryContext, document_indices: IndexArray, nodes: Sequence[TermNode]
) -> dict[TermNode, IndexArray]:
    """Map each of the positional `nodes` to those of `document_indices` in which it occurs."""
    shard_results = (
        context.shards.map_parts(_search_parts, context.group_by_segment(document_indices), nodes) if nodes else []
    )
    part_results = [part_result for shard_result in shard_results for part_result in shard_result]
    return {
        node: np.concatenate([_NO_INDICES, *(part_result[node_index] for part_result in part_results)])
        for node_index, node in enumerate(nodes)
    }


def _search_parts(parts: Sequence[SegmentPart], nodes: Sequence[TermNode]) -> list[list[IndexArray]]:
    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        return list(pool.map(lambda part: _search_part(part, nodes), parts))


def _search_part(part: SegmentPart, nodes: Sequence[TermNode]) -> list[IndexArray]:
    """Accept the index's exact candidates, and verify the others against their text."""
    prefilter = IndexPrefilter(part.segment.word_index)
    stored_texts = part.segment.texts
    matches_by_node = []
    unverified_by_node = []
    is_unverified = np.zeros(part.segment.manifest.document_count, np.bool_)
    for node in nodes:
        candidates = prefilter.find_candidates(node)
        candidates = candidates[part.documents.contains_rows(candidates)]
        is_exact = ~np.isin(candidates, prefilter.partly_indexed_rows) & is_decided_by_index(node)
        matches_by_node.append([candidates[is_exact]])
        unverified_by_node.append(candidates[~is_exact])
        is_unverified[unverified_by_node[-1]] = True
    rows_to_read = np.flatnonzero(is_unverified)
    text_sizes = stored_texts.offsets[rows_to_read + 1] - stored_texts.offsets[rows_to_read]
    for batch_slice in split_by_size(text_sizes, _BYTES_PER_BATCH):
        batch = rows_to_read[batch_slice]
        texts = TokenizedTexts(stored_texts.read_series(batch))
        for node, unverified, matches in zip(nodes, unverified_by_node, matches_by_node, strict=True):
            batch_candidates = unverified[(unverified >= batch[0]) & (unverified <= batch[-1])]
            if len(batch_candidates):
                matches.append(batch[texts.find_matches(node, batch.searchsorted(batch_candidates))])
    return [part.document_offset + np.concatenate(matches) for matches in matches_by_node]
