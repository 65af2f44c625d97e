"""Finds the documents that quote a privileged text, in full or in part."""

import re
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
import polars as pl

from corpuscle.discovery.dedupe.exact_duplicates import SENDER, THREAD_SUBJECT, get_mail_body
from corpuscle.discovery.dedupe.near_duplicates import batch_texts, compute_shingles, find_near_duplicates
from corpuscle.discovery.matter.documents import MAIL_FORMATS, MatterDocuments, RowMask
from corpuscle.discovery.privilege.boilerplate import get_opening_text, remove_boilerplate
from corpuscle.discovery.terms.tokens import extract_words
from corpuscle.schemas.tables import TIME

_MIN_TAGGED_CHARS = 20  # a shorter text could occur in another by chance
_MIN_UNTAGGED_CHARS = 600  # an attachment is often only a signature or a disclaimer
_SEARCH_PREFIX_CHARS = 400
# A passage is 10 words, extended up to 14 to reach 40 bytes, because a Chinese word is one character of three bytes.
_PASSAGE_WORDS = 10
_MAX_PASSAGE_WORDS = 14
_MIN_PASSAGE_BYTES = 40
_NEAR_DUPLICATE_THRESHOLD = 0.7
_MIN_DRAFT_OVERLAP = 0.5
_LINK_TARGET = re.compile(r"(?<=\])\([^)\s]*\)|<(?:https?|mailto):[^>\s]*>")
_QUOTED_LINE = re.compile(r"^[ \t]*(?:>.*|On .{5,200} wrote:$)", re.MULTILINE)
_SEPARATORS = r"-{2,} ?(?:Original Message|Forwarded)|-- $"
# Excludes a horizontal rule, and a From: without an address or a Sent: line, because those can also start a memo.
_HISTORY_START = re.compile(rf"^[ \t]*(?:{_SEPARATORS}|From:(?:.*@|.*\n\s*Sent:))", re.MULTILINE | re.I)
_QUOTE_START = re.compile(rf"^[ \t]*(?:>|On .{{5,200}} wrote:|_{{10,}}|From:|{_SEPARATORS})", re.MULTILINE | re.I)
_ADDRESS_LIST = re.compile(r"@\S{1,200}(?:[^@]{0,45}@\S{1,200})+")


def _count_document_frequency(predicate: pl.Expr) -> pl.Expr:
    """Count the documents with each passage. Mails with one subject count once, and so do near-duplicates."""
    keys = ("subject", "near_group")
    return pl.min_horizontal(pl.col(key).filter(predicate).n_unique().over("passage") for key in keys)


_IS_EARLIER = pl.col("sent") < pl.col("first_sent")
_FREQUENCY = _count_document_frequency(pl.col("row") >= 0)
_EARLIER_FREQUENCY = _count_document_frequency(_IS_EARLIER)
_EARLIER_SENDER_FREQUENCY = _count_document_frequency(_IS_EARLIER & (pl.col("sender") == pl.col("first_sender")))
# Frequency exempts a passage only with evidence that it is not advice: its form, or that the sender routinely
# appended it before, which covers a footer in any language.
_IS_BOILERPLATE = (
    pl.col("has_boilerplate_form")
    | (pl.col("is_after_opening") & (_EARLIER_SENDER_FREQUENCY > 10))
    | (pl.col("is_stock_phrase") & (_EARLIER_FREQUENCY > 10))
)
# A single earlier occurrence may be a draft.
_IS_COMMON = _IS_BOILERPLATE & ((_FREQUENCY > 100) | ((_FREQUENCY > 10) & (_EARLIER_FREQUENCY > 1)))
_IS_VERY_COMMON = _IS_BOILERPLATE & ((_FREQUENCY > 100) | (_EARLIER_FREQUENCY > 10))

# Returns one row per `passage` in the texts, with the index of its `text`.
PassageExtractor = Callable[[list[str]], pl.DataFrame]


class PrivilegedText(NamedTuple):
    text: str
    format: str | None
    created: datetime | None
    is_tagged: bool
    sender: str | None


def find_full_quotes(documents: MatterDocuments, mask: RowMask, sources: Sequence[PrivilegedText]) -> RowMask:
    """Return the documents of `mask` that contain a source's full text. A short source must match exactly."""
    source_indices = []
    source_texts = []
    for source_index, source in enumerate(sources):
        versions = [source.text]
        if source.format in MAIL_FORMATS:
            body = get_mail_body(source.text)
            # A reply may quote only the text that the message added.
            versions = [body, _QUOTE_START.split(body, maxsplit=1)[0]]
        variants = [variant for version in versions for variant in _get_link_variants(version)]
        source_texts += variants
        source_indices += [source_index] * len(variants)
    passages = pl.DataFrame(
        {"text": source_indices, "normalized": _strip_formatting(source_texts)},
        {"text": pl.Int64, "normalized": pl.String},
    )
    substantive_texts = [
        " ".join(remove_boilerplate(text, sources[index].format in MAIL_FORMATS))
        for index, text in zip(source_indices, source_texts, strict=True)
    ]
    passages = passages.with_columns(
        has_boilerplate_form=_strip_formatting(substantive_texts) == "",
        # "Please see the attached file." occurs in every mailbox and discloses nothing.
        is_stock_phrase=extract_words(pl.Series(source_texts, dtype=pl.String)).list.len() < _PASSAGE_WORDS,
        is_after_opening=False,
    )
    passages = passages.filter(pl.col("normalized") != "")
    passage_ids: dict[str, int] = {}
    passages_by_prefix: dict[str, set[str]] = {}
    for source_index, passage in passages["text", "normalized"].iter_rows():
        passage_ids.setdefault(passage, len(passage_ids))
        if len(passage) >= (_MIN_TAGGED_CHARS if sources[source_index].is_tagged else _MIN_UNTAGGED_CHARS):
            passages_by_prefix.setdefault(passage[:_SEARCH_PREFIX_CHARS], set()).add(passage)

    def extract_full_texts(texts: list[str]) -> pl.DataFrame:
        variants = [(index, variant) for index, text in enumerate(texts) for variant in _get_link_variants(text)]
        normalized = _strip_formatting([variant for _, variant in variants])
        prefixes_by_text = (
            normalized.str.extract_many(list(passages_by_prefix), overlapping=True)
            if passages_by_prefix
            else [()] * len(variants)
        )
        matches: list[tuple[int, int]] = []
        for (index, _), text, prefixes in zip(variants, normalized, prefixes_by_text, strict=True):
            contained = (
                passage for prefix in set(prefixes) for passage in passages_by_prefix[prefix] if passage in text
            )
            matches += [(index, passage_ids[passage]) for passage in {text, *contained} if passage in passage_ids]
        return pl.DataFrame(matches, {"text": pl.Int64, "passage": pl.Int64}, orient="row")

    ids = pl.Series([passage_ids[passage] for passage in passages["normalized"]], dtype=pl.Int64)
    targets = _aggregate_passages(passages.with_columns(passage=ids), sources)
    occurrences = _find_passage_occurrences(documents, mask, targets, extract_full_texts)
    return documents.build_mask(occurrences.filter(~_IS_COMMON)["row"].to_numpy()) & mask


def find_partial_quotes(documents: MatterDocuments, mask: RowMask, sources: Sequence[PrivilegedText]) -> RowMask:
    """Return the documents of `mask` that contain a passage of a source.

    A passage does not count if it is common boilerplate, or if the source itself quotes it from earlier mail.
    """
    sources = [source for source in sources if source.format != "record"]  # a load file's fields are not prose
    is_mail = [source.format in MAIL_FORMATS for source in sources]
    authored_texts = [
        _extract_authored_text(source.text) if source.format in MAIL_FORMATS else source.text for source in sources
    ]
    bodies = [get_mail_body(source.text) if source.format in MAIL_FORMATS else "" for source in sources]
    authored = _extract_source_passages(authored_texts)
    pieces_by_text = map(remove_boilerplate, [*authored_texts, *bodies], [*is_mail, *is_mail], strict=True)
    substantive = _extract_source_passages([piece for pieces in pieces_by_text for piece in pieces])["passage"]
    openings = _extract_source_passages(list(map(get_opening_text, authored_texts)))["passage"]
    passages = pl.concat([authored, _extract_source_passages(bodies)]).with_columns(
        has_boilerplate_form=~pl.col("passage").is_in(substantive.implode()),
        is_stock_phrase=False,
        is_after_opening=~pl.col("passage").is_in(openings.implode()),
    )
    occurrences = _find_passage_occurrences(documents, mask, _aggregate_passages(passages, sources), _extract_passages)
    is_from_earlier_mail = ~pl.col("passage").is_in(authored["passage"].implode()) & (_EARLIER_FREQUENCY > 0)
    quoting_rows = occurrences.filter(~_IS_COMMON, ~is_from_earlier_mail)["row"]
    # Drafts and forwards, however numerous, each contain a large fraction of their source's authored passages.
    authored = authored.with_columns(passage_count=pl.len().over("text"))
    shared = occurrences.filter(~_IS_VERY_COMMON).select("row", "passage").unique().join(authored, on="passage")
    overlaps = shared.group_by("row", "text", "passage_count").len()
    draft_rows = overlaps.filter(pl.col("len") >= _MIN_DRAFT_OVERLAP * pl.col("passage_count"))["row"]
    return documents.build_mask(pl.concat([quoting_rows, draft_rows]).to_numpy()) & mask


def _extract_authored_text(mail_text: str) -> str:
    """Return a mail's body without quoted lines and history. Inline replies between quoted lines are retained."""
    return _QUOTED_LINE.sub("", _HISTORY_START.split(get_mail_body(mail_text), maxsplit=1)[0])


def _extract_passages(texts: list[str]) -> pl.DataFrame:
    texts = [_LINK_TARGET.sub("", text) for text in texts]
    shingles = compute_shingles(texts, _PASSAGE_WORDS, _MAX_PASSAGE_WORDS, _MIN_PASSAGE_BYTES)
    return pl.DataFrame({"text": np.arange(len(texts)).repeat(shingles.counts), "passage": shingles.hashes})


def _extract_source_passages(texts: list[str]) -> pl.DataFrame:
    """Return the distinct passages of `texts`, without recipient lists, which unrelated mail also contains."""
    pieces_by_text = [_ADDRESS_LIST.split(text) for text in texts]
    text_indices = pl.Series(np.arange(len(texts)).repeat([len(pieces) for pieces in pieces_by_text]))
    batches = batch_texts(piece for pieces in pieces_by_text for piece in pieces)
    passages = pl.concat(_extract_passages(batch).with_columns(pl.col("text") + start) for start, batch in batches)
    return passages.with_columns(text=text_indices.gather(passages["text"])).unique()


def _aggregate_passages(passages: pl.DataFrame, sources: Sequence[PrivilegedText]) -> pl.DataFrame:
    """Return one row per `passage`. `first_sent` is null if any source is not mail, whose date is unreliable."""
    sent = pl.Series([source.created if source.format in MAIL_FORMATS else None for source in sources], dtype=TIME)
    senders = pl.Series([source.sender for source in sources], dtype=pl.String)
    passages = passages.with_columns(sent=sent.gather(passages["text"]), sender=senders.gather(passages["text"]))
    return passages.group_by("passage").agg(
        pl.col("has_boilerplate_form", "is_stock_phrase", "is_after_opening").all(),
        first_sent=pl.when(~pl.col("sent").has_nulls()).then(pl.min("sent")),
        first_sender=pl.col("sender").sort_by("sent", "sender").first(),
    )


def _find_passage_occurrences(
    documents: MatterDocuments, mask: RowMask, targets: pl.DataFrame, extract_passages: PassageExtractor
) -> pl.DataFrame:
    """Find every `row` of the matter with a `passage` of `targets` that also occurs within `mask`.

    The result has the columns that `_count_document_frequency` groups by.
    """

    def search_documents(search_mask: RowMask, passages: pl.DataFrame) -> pl.DataFrame:
        parts = documents.parts.table.filter(pl.Series(search_mask[documents.parts["row"]]), pl.col("content") >= 0)
        tables = [passages.clear().hstack(parts["row", "content"].clear())]
        if passages.height:
            for start, texts in batch_texts(map(documents.context.read_document_text, parts["content"])):
                matches = extract_passages(texts).join(passages, on="passage").unique()
                if matches.height:
                    tables.append(matches.drop("text").hstack(parts["row", "content"][matches["text"] + start]))
        return pl.concat(tables)

    # Frequency is measured over the whole matter, so that it does not depend on `mask`.
    table = search_documents(mask, targets)
    matched_targets = targets.join(table, on="passage", how="semi")
    table = table.vstack(search_documents(documents.is_document & ~mask, matched_targets))
    is_mail = pl.col("format").is_in(MAIL_FORMATS)
    rows = table.select("row").unique().sort("row")
    metadata = documents.context.catalog.document_metadata[rows["row"]].select(
        sent=pl.when(is_mail).then("created"), subject=pl.when(is_mail).then(THREAD_SUBJECT), sender=SENDER
    )
    metadata = rows.hstack(metadata)
    near_groups = find_near_duplicates(documents, rows["row"].to_numpy(), _NEAR_DUPLICATE_THRESHOLD)
    table = table.join(metadata.join(near_groups.select("row", near_group="pivot"), on="row", how="left"), on="row")
    return table.with_columns(
        pl.coalesce("subject", pl.col("content").cast(pl.String)), pl.coalesce("near_group", "row")
    )


def _get_link_variants(text: str) -> set[str]:
    """Return `text` with and without link targets, which mail clients add and drop when quoting."""
    return {text, _LINK_TARGET.sub("", text)}


def _strip_formatting(texts: list[str]) -> pl.Series:
    """Remove case, punctuation and whitespace, all of which quoting and format conversion change."""
    return extract_words(pl.Series(texts, dtype=pl.String)).list.join("")
