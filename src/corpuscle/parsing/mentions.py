"""Extracts the heading and the references of each document in a batch.

References are not resolved here: a content has no path, so targets are resolved per snapshot.
"""

import polars as pl

LABELS = ("exhibit", "schedule", "annex", "annexure", "appendix", "attachment", "addendum", "amendment", "enclosure")
PLURAL_LABELS = ("exhibits", "schedules", "annexes", "annexures", "appendices", "attachments", "amendments")
DOCUMENT_NOUNS = (
    "addendum affidavit agreement amendment analysis assessment assignment budget bylaws certificate certification "
    "charter checklist consent contract declaration deed filing guarantee guaranty guide guideline handbook "
    "indenture invoice lease letter licence license manual memo memorandum minutes mortgage note notice opinion "
    "order plan playbook policies policy procedure proposal prospectus protocol register report resolution review "
    "runbook schedule sheet specification standard statement study summaries summary survey"
)
_EXTENSIONS = "pdf|docx?|xlsx?|xlsm|pptx?|od[tsp]|rtf|txt|mdx?|rst|html?|csv|tsv|eml|msg|zip|epub|tiff?|png|jpe?g|ipynb"
# Capitalized in a heading or at the start of a sentence, but never part of a name.
_NAME_STOP_WORDS = (
    "a|all|an|and|any|are|as|at|be|by|document|each|every|for|from|if|in|is|its|no|of|on|or|our|per|said|see|such|"
    "that|the|their|these|this|to|under|upon|with|your"
)
CONTAINER_SEPARATOR = " of "  # in the target of a label that names its document: "Exhibit A of Escrow Agreement"
_MAX_MENTIONS_PER_DOCUMENT = 5000  # later mentions are dropped
_HEAD_CHARS = 2000

_WORD_BOUNDARY = r"(?-u:\b)"  # a Unicode boundary would take the whole pattern off the regex engine's fast path
_GAP = r"(?:[ \u{a0}]+\n?|\n)"


def _build_capitalized_pattern(words: tuple[str, ...] | list[str]) -> str:
    return f"(?:{'|'.join(form for word in words for form in (word.title(), word.upper()))})"


_IDENTIFIER = rf"(?:[0-9]+[A-Za-z]?|[IVX]+|[A-Z])(?:[.\-][0-9]+)*{_WORD_BOUNDARY}"
_LABEL = rf"{_build_capitalized_pattern(LABELS)}{_GAP}(?:N[Oo]\.? ?|#)?[\"“]?{_IDENTIFIER}"
_LABEL_LIST = rf"{_build_capitalized_pattern(PLURAL_LABELS)}{_GAP}{_IDENTIFIER}(?:(?:,|,? and| &){_GAP}{_IDENTIFIER})*"
_NUMBER = rf"[A-Z]{{2,}}(?:-[A-Z]+)*(?:[-_]?[0-9]{{3,}}|-[0-9]{{2}})(?:[-_][0-9]+)*{_WORD_BOUNDARY}"
_LABELED_NUMBER = rf"[A-Z][a-z]+ (?:No\.|[Nn]umber:?|#) ?[0-9]{{3,}}(?:-[0-9]+)*{_WORD_BOUNDARY}"
_CUE = rf"(?:[Tt]he|[Ss]ee|[Pp]er|[Tt]his|Document:){_GAP}[\"“*]*"
_ANNEXED_TO = (
    rf"{_build_capitalized_pattern([*PLURAL_LABELS, 'amendment', 'addendum', 'supplement'])}{_GAP}(?:to|TO){_GAP}"
)
_NOUN = rf"{_build_capitalized_pattern(DOCUMENT_NOUNS.split())}[sS]?{_WORD_BOUNDARY}"
_WORD = r"[A-Z][A-Za-zÀ-ÿ'’&\-]*"
_NAME = rf"(?:{_ANNEXED_TO}(?:the{_GAP})?)?(?:{_WORD}{_GAP})+{_NOUN}"
# A wrapped line in a PDF is often parsed as a separate paragraph or heading.
_WRAPPED_NAME = rf"(?:{_WORD}{_GAP})*{_WORD}\**\n\n(?:#+ |\*\*)?(?:{_WORD} )*{_NOUN}"
_OF = rf"{_GAP}(?:to|of){_GAP}(?:the{_GAP}|Document:{_GAP})+"
_PROSE_MENTION = (
    rf"(?:{_CUE})?(?:(?:{_LABEL}|{_LABEL_LIST})(?:{_OF}{_NAME})?|{_NAME}(?: (?:No\. ?)?{_IDENTIFIER})?)"
    rf"|{_CUE}{_WRAPPED_NAME}"
)
_FILE = rf"[A-Za-z0-9_][A-Za-z0-9À-ÿ_./\-]*\.(?i-u:{_EXTENSIONS}){_WORD_BOUNDARY}"
_QUOTED_FILE = rf"(?:[\"“`]|<< ?(?:File: )?)[^\"“”`<>\n]+\.(?i-u:{_EXTENSIONS}) ?(?:[\"”`]|>>)"

_LINK_TEXT = r"(?:[^\[\]]|\[[^\[\]]*\])*"
_HREF = r"<[^<>\n]+>|(?:[^()\s]|\([^()\s]*\))+(?: [^()\s\"']+)*"
_INLINE_LINK = rf"!?\[({_LINK_TEXT})\]\( *({_HREF})(?: +[\"'][^\n)]*[\"'])? *\)"
_DEFINED_LINK = r"(?m:^) {0,3}\[([^\[\]^\n][^\[\]\n]*)\]: +(<[^<>\n]+>|\S*[./]\S+)"
_HTML_LINK = r"<[aA] [^<>]*(?:href|HREF)=[\"']([^\"'<>]+)[\"'][^<>]*>([^<\n]*)"
_WIKI_LINK = r"!?\[\[([^\[\]|\n]+?)(?:\\?\|([^\[\]\n]*))?\]\]"
_SKIPPED = r"(?m:^) *```(?s:.*?)\n *```|`[^`\n]+`|(?:https?://|www\.)[^\s)>\]]+"  # code and bare URLs

# No file name is this long, and `_FILE` would rescan such a token from each word boundary in it.
_OVERLONG_TOKEN = r"[A-Za-z0-9À-ÿ_./\-]{400,}"

# One pass, so that the text of a link or file name does not also match as another kind of mention.
_ANY_MENTION = "|".join(
    [
        *(_QUOTED_FILE, _SKIPPED, _INLINE_LINK, _WIKI_LINK, _DEFINED_LINK, _HTML_LINK),
        rf"{_WORD_BOUNDARY}(?:{_FILE}|{_PROSE_MENTION}|{_LABELED_NUMBER}|{_NUMBER})",
    ]
)
_LABEL_LINE = rf"[#*_ ]*{_LABEL}[\"”*_ ]*(?:[-–—:.(][^\n]*|[A-Z][^a-z\n]*|(?:[A-Z][A-Za-z]* ?)+\**)?"
_DOCUMENT_NUMBER = rf"(?m)^[#*| ]*(?:[A-Za-z]+ )?(?i:no\.?|number|id|ref\.?|reference|#)[*:| ]+({_NUMBER})"

_match = pl.col("match")
_target = pl.col("target")


def _build_mention_columns(kind: str | pl.Expr, text: pl.Expr, target: pl.Expr) -> list[pl.Expr]:
    kind = pl.lit(kind) if isinstance(kind, str) else kind
    return [pl.col("row"), pl.col("position"), kind.alias("kind"), text.alias("text"), target.alias("target")]


def _extract_links(matches: pl.LazyFrame) -> list[pl.LazyFrame]:
    def extract_syntax(pattern: str, kind: str | pl.Expr, text_group: int, target_group: int) -> pl.LazyFrame:
        text, target = (_match.str.extract(f"^{pattern}$", group) for group in (text_group, target_group))
        target = target.str.strip_chars("<> ")
        mentions = matches.select(_build_mention_columns(kind, pl.coalesce(text.replace("", None), target), target))
        external_target_pattern = r"^(?:#|//|[A-Za-z][A-Za-z0-9+.\-]*:\S)"
        return mentions.filter(
            ~_target.str.contains(external_target_pattern), _target.str.contains(r"[\p{L}\p{N}]|^\.+/")
        )

    link_or_image = pl.when(_match.str.starts_with("!")).then(pl.lit("image")).otherwise(pl.lit("link"))
    return [
        extract_syntax(_INLINE_LINK, link_or_image, 1, 2),
        extract_syntax(_DEFINED_LINK, "link", 1, 2),
        extract_syntax(_HTML_LINK, "link", 2, 1),
        extract_syntax(_WIKI_LINK, "wiki", 2, 1).filter(~_target.str.contains(r"^[0-9., \-]+$")),
    ]


def _extract_prose_mentions(matches: pl.LazyFrame) -> list[pl.LazyFrame]:
    is_file = _match.str.contains(f"^(?:{_FILE}|{_QUOTED_FILE})$") & ~_match.str.contains(r"^www\.|://")
    is_number = _match.str.contains(f"^(?:{_LABELED_NUMBER}|{_NUMBER})$")
    file = _match.str.replace(r"^<< ?(?:File: )?", "").str.strip_chars('"“”`> ')
    prose_matches = matches.filter(
        ~is_file, ~is_number, _match.str.contains("^[A-Za-z]"), ~_match.str.contains("^http|^www")
    )
    prose_matches = prose_matches.with_columns(
        label=_match.str.extract(rf"{_WORD_BOUNDARY}({_LABEL}|{_LABEL_LIST})(?:{_OF}|$)"),
        container=_match.str.extract(rf"{_IDENTIFIER}{_OF}({_NAME})$"),
    )
    labels = prose_matches.filter(pl.col("label").is_not_null()).with_columns(
        word=pl.col("label").str.extract(r"^([A-Za-z]+)").str.to_titlecase(),
        identifier=pl.col("label").str.replace(r"^[A-Za-z]+\s+(?:N[Oo]\.?)?", "").str.extract_all(_IDENTIFIER),
    )
    singular = pl.col("word").str.replace(r"ices$", "ix").str.replace(r"(x)es$|s$", "${1}")
    label = pl.concat_str(
        singular + " " + pl.col("identifier"), "container", separator=CONTAINER_SEPARATOR, ignore_nulls=True
    )
    name = pl.coalesce("container", _match.str.extract(f"({_WRAPPED_NAME}$|{_NAME})"))
    is_annex = name.str.contains(f"^{_ANNEXED_TO}")
    name = pl.when(is_annex).then(name).otherwise(name.str.replace(rf"(?is)^(?:.*\s)?(?:{_NAME_STOP_WORDS})\s+", ""))
    # Without a cue such as "the" or "see", a phrase may be a heading, so it resolves only to a file with that name.
    name_kind = pl.when(_match.str.contains(f"^{_CUE}|{_OF}")).then(pl.lit("name")).otherwise(pl.lit("phrase"))
    names = prose_matches.filter(pl.col("label").is_null() | pl.col("container").is_not_null())
    names = names.filter(~_match.str.contains(r"(?:^|\s)(?i:this)\s")).with_columns(name=name)
    return [
        matches.filter(is_file).select(_build_mention_columns("file", file, file)),
        matches.filter(is_number).select(
            _build_mention_columns("number", _match, _match.str.replace("^[A-Z][a-z]+ [^0-9]+", ""))
        ),
        labels.explode("identifier").select(_build_mention_columns("label", pl.col("label"), label)),
        names.select(
            _build_mention_columns(name_kind, pl.col("name"), pl.col("name").str.replace_all("[#*]", ""))
        ).filter(_target.str.contains(r"\s")),
    ]


def _extract_parts(texts: pl.LazyFrame) -> list[pl.LazyFrame]:
    """Extract the exhibits that each document contains, and its own document number."""
    # Consecutive label lines, or a label line at the end of the text, are a list of exhibits and not an exhibit.
    lines = pl.col("markdown").str.extract_all(rf"(?m)(?:^{_LABEL_LINE}\n\s*)+")
    runs = texts.select("row", "markdown", match=lines, position=0).explode("match").drop_nulls("match")
    runs = runs.filter(~pl.col("markdown").str.ends_with(_match)).with_columns(_match.str.strip_chars())
    label = _match.str.extract(f"({_LABEL})").str.replace_all(r"N[Oo]\.? ?|[#\"“]", "")
    number = pl.col("markdown").str.head(_HEAD_CHARS // 2).str.extract(_DOCUMENT_NUMBER)
    return [
        runs.filter(~_match.str.contains("\n")).select(_build_mention_columns("part", _match, label)),
        texts.with_columns(position=0).select(_build_mention_columns("own number", number, number)),
    ]


def _extract_heading(markdown: pl.Expr) -> pl.Expr:
    head = markdown.str.head(_HEAD_CHARS)
    front_matter_title = head.str.extract(r"^---\n(?:[^\n]+\n)*?title: *[\"']?([^\n]*[^\n\"'])")
    body = head.str.replace(r"(?s)^---\n.*?\n---\n", "")
    markdown_heading = body.str.extract(r"^\s*(?:[^\n]*\n+){0,3}?#{1,6} +([^\n]+)")
    # The first line is a title if a blank line or an underline follows it, or if its words are capitalized.
    first_line = pl.coalesce(
        body.str.extract(r"^\s*([^\n]*)(?:\n[ =\-]*\n|\s*$)"),
        body.str.extract(r"^\s*((?:[^\sa-z]\S* +|[a-z]{1,3} +)*[^\sa-z]\S*) *\n"),
    )
    is_markup_or_sentence = first_line.str.contains(r"^[|<!{`]|[a-z][.,;:]$|\s[a-z]+\s.*[.,;:]$")
    first_line = pl.when(first_line.str.len_chars() <= 120, ~is_markup_or_sentence).then(first_line)
    heading = pl.coalesce(front_matter_title, markdown_heading, first_line).str.replace_all(
        r"\[([^\]]*)\]\([^)]*\)|<[^<>]*>|[*`]", "${1}"
    )
    return heading.str.strip_chars(" #\t").str.head(200).replace("", None)


def add_mentions(documents: pl.DataFrame) -> pl.DataFrame:
    """Add `heading` and `mentions` columns computed from `markdown`. Mentions are unique and in text order."""
    texts = documents.select("markdown").with_row_index("row")
    searchable_text = pl.col("markdown").str.replace_all(_OVERLONG_TOKEN, "_")
    matches = texts.select("row", match=searchable_text.str.extract_all(_ANY_MENTION)).explode("match")
    matches = matches.drop_nulls().unique(maintain_order=True)
    matches = matches.with_columns(position=pl.int_range(pl.len(), dtype=pl.Int32).over("row"))
    matches = matches.filter(pl.col("position") < _MAX_MENTIONS_PER_DOCUMENT)
    is_link = _match.str.contains(r"^ *(?:!?\[|<[aA] )")
    mention_frames = [
        *_extract_links(matches.filter(is_link).lazy()),
        *_extract_prose_mentions(matches.filter(~is_link).lazy()),
        *_extract_parts(texts.lazy()),
    ]
    mentions = (
        pl.concat(mention_frames)
        .drop_nulls("target")
        .with_columns(pl.col("text").str.head(200), _target.str.replace_all(r"\s+", " ").str.head(1000))
        .sort("position", maintain_order=True)
        .unique(["row", "kind", "target"], keep="first", maintain_order=True)
        .group_by("row")
        .agg(mentions=pl.struct("kind", "text", "target"))
        .collect()
    )
    texts = texts.join(mentions, on="row", how="left", maintain_order="left")
    return documents.with_columns(texts.select("mentions", heading=_extract_heading(pl.col("markdown"))))
