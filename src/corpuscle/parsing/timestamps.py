"""Converts timestamps from file metadata to UTC."""

from datetime import UTC, datetime


def convert_to_utc(timestamp: datetime | None) -> datetime | None:
    """Convert `timestamp` to UTC, assuming UTC if it is naive. Return None for sentinel years such as 1601 and 4501."""
    if timestamp is None or not 1700 < timestamp.year < 3000:
        return None
    return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


def parse_iso_time(text: object) -> datetime | None:
    """Parse an ISO 8601 timestamp as UTC. Return None if `text` is not one."""
    try:
        return convert_to_utc(datetime.fromisoformat(str(text).strip()))
    except ValueError:
        return None
