"""Recognizes disclaimers by their wording and signatures by their layout.

Frequency alone is insufficient, because advice that was widely forwarded is as frequent as a disclaimer.
"""

import re

_QUOTE_PREFIX = re.compile(r"^[ \t]*(?:>[ \t]*)+", re.MULTILINE)
_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+|\n(?=[A-Z][a-z])")
_SALUTATION = re.compile(r".{0,40}[,:!]|[^a-z]*|(?i:hi|hello|dear)\b.{0,30}")
_WORD = re.compile(r"\S*\w\S*")
_DISCLAIMER_PHRASES = (
    r"intended (?:recipient|addressee|solely|only|exclusively|for the (?:sole |exclusive )?use)",
    r"sole use of|(?:named|their|the) addressees?",
    r"received? (?:this|it)\b[\w\s-]{0,40}(?:in error|by mistake)",
    r"(?:notify|contact|inform) the sender",
    r"(?:dissemination|distribution|copying|disclosure)\b[^.]{0,120}(?:prohibited|unauthori[sz]ed)",
    r"originated (?:from )?outside|external (?:e-?mail|sender)|do not click|consider the environment",
    r"scanned for (?:all )?(?:viruses|malware)|virus[ -]free|free (?:of|from) (?:any )?virus",
    r"circular 230|registered (?:in england|office)|to unsubscribe|all rights reserved",
    r"(?:may|might) (?:also )?(?:contain|be) (?:legally )?(?:confidential|privileged)",
    r"(?:richtige|beabsichtigte) (?:adressat|empfänger)|irrtümlich erhalten|(?:reçu|recevez) ce \w+ par erreur",
    r"intention exclusive|recibido este \w+ por error|exclusivamente a su destinatario",
)
_DISCLAIMER = re.compile("|".join(_DISCLAIMER_PHRASES).replace("[ -]", r"[\s-]").replace(" ", r"\s"), re.IGNORECASE)
_DISCLAIMER_INTRODUCTION = re.compile(
    r"\b(?:this|the|diese|ce|este)\s(?:\w+\s)?(?:e-?mail|message|communication|transmission|mensaje)\b", re.IGNORECASE
)
_AMOUNT_OR_CJK_CLAUSE = re.compile(r"[$€£¥]|[\u3040-\u9fff]{10}")  # CJK has no spaces or capitalization
_MIN_CAPITALIZED_FRACTION = 0.6
_MAX_UPPERCASE_WORDS = 6


def _split_paragraphs(text: str) -> list[str]:
    return [paragraph.strip() for paragraph in _PARAGRAPH_BREAK.split(_QUOTE_PREFIX.sub("", text)) if paragraph.strip()]


def _find_opening_index(paragraphs: list[str]) -> int:
    return next((index for index, paragraph in enumerate(paragraphs) if not _SALUTATION.fullmatch(paragraph)), 0)


def get_opening_text(text: str) -> str:
    """Return `text` up to the end of its first paragraph that is not a salutation or a banner."""
    paragraphs = _split_paragraphs(text)
    return "\n\n".join(paragraphs[: _find_opening_index(paragraphs) + 1])


def _is_signature_line(line: str) -> bool:
    """Match names, titles, addresses and phone numbers, but not an uppercase sentence or a line with an amount."""
    words = _WORD.findall(line)
    if not words or _AMOUNT_OR_CJK_CLAUSE.search(line) or (line.isupper() and len(words) > _MAX_UPPERCASE_WORDS):
        return False
    capitalized_count = sum(word != word.lower() or bool(re.search(r"[\d@]|www\.|://", word)) for word in words)
    return capitalized_count >= _MIN_CAPITALIZED_FRACTION * len(words)


def _remove_disclaimer(paragraph: str, is_opening: bool) -> str:
    """Replace a disclaimer by NUL. In the opening paragraph, what follows its last phrase may be the message."""
    sentences = [" ".join(sentence.split()) for sentence in _SENTENCE_BREAK.split(paragraph)]
    matches = [index for index, sentence in enumerate(sentences) if _DISCLAIMER.search(sentence)]
    if not matches:
        return paragraph
    start = matches[0]
    while start and _DISCLAIMER_INTRODUCTION.search(sentences[start - 1]):
        start -= 1
    end = matches[-1] + 1 if is_opening else len(sentences)
    return "\n".join([*sentences[:start], "\0", *sentences[end:]])


def remove_boilerplate(text: str, is_mail: bool) -> list[str]:
    """Return the pieces of `text` between its disclaimers and, if it is a mail's body, its signatures."""
    paragraphs = _split_paragraphs(text)
    opening_index = _find_opening_index(paragraphs)
    without_disclaimers = "\n".join(
        _remove_disclaimer(paragraph, index <= opening_index) for index, paragraph in enumerate(paragraphs)
    )
    lines = without_disclaimers.split("\n")
    return "\n".join("\0" if is_mail and _is_signature_line(line) else line for line in lines).split("\0")
