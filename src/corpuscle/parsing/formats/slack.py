"""Converts a Slack export to one Markdown file per thread, and one per day for messages outside threads."""

import html
import json
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import groupby
from typing import Any

from corpuscle.parsing.document import ContainerMember, join_paragraphs
from corpuscle.utils.paths import get_base_name

_logger = logging.getLogger(__name__)

SlackMessage = dict[str, Any]

_DAY_FILE = re.compile(r"(.+)/\d{4}-\d\d-\d\d\.json")
_MARKUP = re.compile(r"<([@#!]?)([^<>|]+)(?:\|([^<>]*))?>")


def is_export(names: Sequence[str]) -> bool:
    """Return whether the archive member `names` are those of a Slack export."""
    return any(get_base_name(name) in ("channels.json", "users.json") for name in names) and any(
        map(_DAY_FILE.fullmatch, names)
    )


def get_sort_key(name: str) -> tuple[bool, str]:
    """Return a key that sorts the user and channel lists first, and then each channel's daily files."""
    return bool(_DAY_FILE.fullmatch(name)), name


def convert_export(files: Iterable[ContainerMember]) -> Iterator[ContainerMember]:
    """Yield transcripts for `files`, which must be sorted by `get_sort_key`. Other files are yielded unchanged."""
    names_by_id: dict[str, str] = {}
    for channel, group in groupby(files, lambda file: day[1] if (day := _DAY_FILE.fullmatch(file.name)) else None):
        messages: list[SlackMessage] = []
        for file in group:
            is_name_list = get_base_name(file.name) in ("users.json", "channels.json")
            records = _load_records(file) if channel or is_name_list else None
            if channel and records is not None and all(_get_sent_time(record) for record in records):
                messages += records
                continue
            if is_name_list and records:
                names_by_id |= {str(record.get("id")): _get_display_name(record) for record in records}
            yield file
        messages_by_stem: dict[str, list[SlackMessage]] = {}
        for message in sorted(messages, key=lambda message: float(message["ts"])):
            thread_time = _get_sent_time({"ts": message.get("thread_ts")})
            stem = f"{thread_time:%Y-%m-%d %H%M%S.%f} thread" if thread_time else f"{_get_sent_time(message):%Y-%m-%d}"
            messages_by_stem.setdefault(stem, []).append(message)
        for stem, thread in messages_by_stem.items():
            text = _render_transcript(get_base_name(str(channel)), thread, names_by_id)
            yield ContainerMember(f"{channel}/{stem}.md", text.encode(errors="replace"), _get_sent_time(thread[-1]))


def _load_records(file: ContainerMember) -> list[SlackMessage] | None:
    try:
        records = json.loads(file.data) if isinstance(file.data, bytes) else None
    except ValueError as error:
        _logger.debug("Slack export file is not valid JSON (%s)", type(error).__name__)
        return None
    return records if isinstance(records, list) and all(isinstance(record, dict) for record in records) else None


def _get_sent_time(message: SlackMessage) -> datetime | None:
    try:
        return datetime.fromtimestamp(float(message["ts"]), UTC)
    except KeyError, TypeError, ValueError, OverflowError:
        return None


def _get_display_name(record: SlackMessage) -> str:
    return str(record.get("real_name") or (record.get("profile") or {}).get("real_name") or record.get("name") or "")


def _render_transcript(channel: str, messages: list[SlackMessage], names_by_id: dict[str, str]) -> str:
    def expand_markup(match: re.Match[str]) -> str:
        sigil, target, label = match.groups()
        if not sigil:
            return f"[{label}]({target})" if label else target
        return ("#" if sigil == "#" else "@") + (names_by_id.get(target) or label or target)

    def get_author(message: SlackMessage) -> str:
        user = message.get("user", "")
        return (
            names_by_id.get(user)
            or _get_display_name(message.get("user_profile") or {})
            or message.get("username")
            or user
            or "?"
        )

    def render_message(message: SlackMessage) -> str:
        lines = [message.get("text") or "\n".join(_collect_texts(message.get("blocks")))]
        lines += [f"> {text}" for text in _collect_texts(message.get("attachments"))]
        lines += [
            f"Before an edit: {text}" for text in _collect_texts(message.get("original") or message.get("previous"))[:1]
        ]
        lines += [
            f"File: {file.get('name') or file.get('title') or file.get('id')}" for file in message.get("files", ())
        ]
        text = html.unescape(_MARKUP.sub(expand_markup, "\n".join(filter(None, lines))))
        return f"{get_author(message)} ({_get_sent_time(message):%Y-%m-%d %H:%M} UTC): {text}"

    first = messages[0]
    title = f"#{channel}, {_get_sent_time(first):%Y-%m-%d}"
    fields = {"title": title, "author": get_author(first), "date": str(_get_sent_time(first)), "channel": channel}
    front_matter = "\n".join(f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in fields.items())
    return join_paragraphs(f"---\n{front_matter}\n---", *map(render_message, messages)) + "\n"


def _collect_texts(node: object) -> list[str]:
    """Collect the visible text of nested Slack blocks and attachments."""
    if isinstance(node, list):
        return [text for child in node for text in _collect_texts(child)]
    if not isinstance(node, dict):
        return []
    visible_texts = [
        value for key in ("pretext", "title", "text", "value") if isinstance(value := node.get(key), str) and value
    ]
    return visible_texts + _collect_texts(list(node.values()))
