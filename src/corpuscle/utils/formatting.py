"""Formats counts and sizes for messages."""


def format_count(number: int, noun: str) -> str:
    """Return `number` with `noun`, pluralized with "s": "1 file", "2,000 files"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_bytes(size: float) -> str:
    """Return `size`, in bytes, with a decimal unit: "1.5 MB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def format_counts(counts: dict[str, int]) -> str:
    """Return `counts` as "3 ok, 1 failed", or "none" if it is empty."""
    return ", ".join(f"{number:,} {name}" for name, number in counts.items()) or "none"
