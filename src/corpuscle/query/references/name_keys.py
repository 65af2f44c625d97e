"""Polars expressions that normalize a name from a sentence, a title or a file name to one lookup key."""

import polars as pl

from corpuscle.parsing.mentions import DOCUMENT_NOUNS, LABELS

_EXTENSION = r"\.[A-Za-z][A-Za-z0-9]{0,7}$"
_CANONICAL_WORDS = {
    " the ": " ",
    " no ": " ",
    " memorandum ": " memo ",
    " licence ": " license ",
    " exh ": " exhibit ",
    " sched ": " schedule ",
}
_PREPOSITION = "to|of|for|in|on|under|between|about|per|see|re|fw|fwd"
_NOUN = "|".join(noun.removesuffix("s") for noun in DOCUMENT_NOUNS.split())


def normalize_words(text: pl.Expr) -> pl.Expr:
    """Split `text` into lower-case words separated by single spaces. `ExhibitB_v2` becomes `exhibit b v 2`."""
    text = text.str.normalize("NFKD").str.replace_all(r"['’]s(?-u:\b)|[\u0300-\u036f'’]", "")
    word_pattern = r"[A-Z]+[a-z]*|[a-z]+|[0-9]+|[\p{L}\p{M}\p{N}--\p{ASCII}]+"
    return text.str.extract_all(word_pattern).list.join(" ").str.to_lowercase()


def build_key(text: pl.Expr) -> pl.Expr:
    """Apply `normalize_words` and `_CANONICAL_WORDS`, then remove plural endings."""
    padded = (" " + normalize_words(text) + " ").str.replace_many(_CANONICAL_WORDS)
    return padded.str.replace_all("([a-z]{3})s ", "${1} ").str.strip_chars()


def strip_extension(name: pl.Expr) -> pl.Expr:
    """Remove the file extension from `name`."""
    return name.str.replace(_EXTENSION, "")


def strip_ordinal(key: pl.Expr) -> pl.Expr:
    """Remove a numeric prefix that only sets the sort order, as in `03 escrow agreement`."""
    return key.str.replace(r"^(?:[0-9]{1,3} )+([^0-9])", "${1}")


def extract_label(key: pl.Expr) -> pl.Expr:
    """Extract an exhibit label, such as `exhibit b`, from `key`."""
    key = key.str.replace(f"(?:^| )(?:{_PREPOSITION}) .*", "")  # "Notes on Exhibit B" is not Exhibit B
    return key.str.extract(rf"(?:^| )((?:{'|'.join(LABELS)}) (?:[0-9]{{1,3}}|[ivx]+|[a-z])(?: [0-9]{{1,2}})*)(?: |$)")


def has_document_noun(key: pl.Expr) -> pl.Expr:
    """Test whether `key` contains one of `DOCUMENT_NOUNS` after its first word."""
    return key.str.contains(f" (?:{_NOUN})(?: |$)")


def extract_phrase(key: pl.Expr) -> pl.Expr:
    """Extract the short name used in body text: `closing checklist` from `closing checklist and conditions`."""
    before_preposition = key.str.replace(f"(?:^| )(?:{_PREPOSITION}) .*", "")
    return before_preposition.str.extract(f"^(.+ (?:{_NOUN}))(?: |$)")
