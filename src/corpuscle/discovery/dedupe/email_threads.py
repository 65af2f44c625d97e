"""Groups mail into threads and finds the inclusive messages, which together contain all of a thread's content."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.cluster.hierarchy import DisjointSet

from corpuscle.discovery.dedupe.exact_duplicates import (
    REPLY_PREFIX_PATTERN,
    THREAD_SUBJECT,
    get_all_fingerprints,
    get_mail_body,
    get_native_rows,
    select_participants,
)
from corpuscle.discovery.matter.documents import MAIL_FORMATS, MatterDocuments, RowIndices, select_header

_MAX_COMPARED_MESSAGES = 500
_MIN_QUOTED_CHARS = 40
_THREAD_INDEX_CHARS = 29  # the base64 length of Outlook's 22-byte conversation id
_QUOTING_ARTIFACTS = re.compile(r"[\s>|]+|<(?:mailto|https?):[^>]*>")


class _ThreadMessage(NamedTuple):
    catalog_row: int
    ids: list[str]  # its Message-ID and those that it replies to
    subject: str
    is_reply: bool
    participants: list[str]
    body: str  # without `_QUOTING_ARTIFACTS`


def find_threads(documents: MatterDocuments, rows: RowIndices) -> pl.DataFrame:
    """Return one row per mail that is not an attachment: `row`, its thread's `first_row` and why it is `inclusive`."""
    messages = _load_messages(documents, rows)
    attachments = defaultdict[int, set[str]](set)
    attachment_rows = np.flatnonzero(documents.is_document & (documents.columns["parent"] >= 0))
    family_rows = documents.family_rows[attachment_rows].tolist()
    for family_row, fingerprint in zip(family_rows, get_all_fingerprints(documents)[attachment_rows], strict=True):
        attachments[family_row].add(fingerprint)
    records = []
    for thread in _group_into_threads(messages):
        for index, message in enumerate(thread):
            later_messages = thread[index + 1 : index + 1 + _MAX_COMPARED_MESSAGES]
            reasons = []
            if not any(message.body in later.body for later in later_messages):
                reasons.append("text")
            later_attachments = (attachments[later.catalog_row] for later in later_messages)
            if attachments[message.catalog_row].difference(*later_attachments):
                reasons.append("attachments")
            records.append((message.catalog_row, thread[0].catalog_row, " and ".join(reasons) or None))
    return pl.DataFrame(records, {"row": pl.Int64, "first_row": pl.Int64, "inclusive": pl.String}, orient="row")


def _load_messages(documents: MatterDocuments, rows: RowIndices) -> list[_ThreadMessage]:
    """Return the mails, oldest first. Among duplicates the first path sorts last, which makes it the inclusive one."""
    context = documents.context
    native_rows = get_native_rows(documents)[rows]
    table = context.catalog.document_metadata[native_rows].with_columns(
        row=rows, content=context.catalog.document_indexes[native_rows]
    )
    table = table.filter(pl.col("format").is_in(MAIL_FORMATS), pl.Series(documents.columns["parent"][rows] < 0))
    id_headers = map(select_header, ("message-id", "in-reply-to", "references"))
    ids = pl.concat_str(id_headers, separator=" ", ignore_nulls=True).str.to_lowercase().str.extract_all(r"<[^<>\s]+>")
    table = table.sort("created", "row", descending=[False, True]).select(
        "row",
        "content",
        ids=pl.concat_list(ids, select_header("thread-index").str.head(_THREAD_INDEX_CHARS)).list.drop_nulls(),
        subject=THREAD_SUBJECT,
        is_reply=select_header("subject").fill_null("").str.contains(REPLY_PREFIX_PATTERN),
        participants=select_participants("from", "to", "cc"),
    )
    messages = []
    for catalog_row, document_index, message_ids, subject, is_reply, participants in table.iter_rows():
        body = _QUOTING_ARTIFACTS.sub("", get_mail_body(context.read_document_text(document_index)))
        messages.append(_ThreadMessage(catalog_row, message_ids, subject, is_reply, participants, body))
    return messages


def _group_into_threads(messages: Sequence[_ThreadMessage]) -> Iterator[list[_ThreadMessage]]:
    """Group by header ids, and, because exports often drop those, by subject plus a quote or two participants."""
    threads = DisjointSet(range(len(messages)))
    index_by_id: dict[str, int] = {}
    indices_by_subject = defaultdict[str, list[int]](list)
    for index, message in enumerate(messages):
        for message_id in message.ids:
            threads.merge(index_by_id.setdefault(message_id, index), index)
        earlier_indices = indices_by_subject[message.subject]
        participants = set(message.participants)
        is_unlinked_reply = message.is_reply and message.subject and len(message.ids) < 2
        for earlier_index in reversed(earlier_indices[-_MAX_COMPARED_MESSAGES:]):
            earlier = messages[earlier_index]
            is_quoted = (
                len(earlier.body) >= _MIN_QUOTED_CHARS
                and not threads.connected(earlier_index, index)
                and earlier.body in message.body
            )
            if is_quoted or (is_unlinked_reply and len(participants.intersection(earlier.participants)) >= 2):
                threads.merge(earlier_index, index)
                is_unlinked_reply = False
        earlier_indices.append(index)
    return ([messages[index] for index in sorted(thread)] for thread in threads.subsets())
