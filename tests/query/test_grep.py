import random
import shutil
import subprocess
import sys

import polars as pl
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from corpuscle import Corpus
from corpuscle.index.tokenization import normalize_texts
from corpuscle.index.word_index import build_phrases
from corpuscle.parsing.document import normalize_text
from corpuscle.query.grep import file_search
from corpuscle.query.grep.regex_planner import plan_regex
from corpuscle.schemas.errors import BadRequestError
from corpuscle.utils.globs import escape_regex
from tests.support.files import make_pdf, write_tree
from tests.support.inline import run_ingest

WORDS = [
    *("rent", "Rent", "rental", "parent", "AT&T", "5.0", "2024", "a_b", "x-ray", "aaa", "m²", "½", "$", "[", "{1}"),
    *("café", "CAFÉ", "cafe\u0301", "Straße", "STRAẞE", "ΟΔΟΣ", "οδος", "\u212aelvin", "ſ", "İstanbul", "क्षमा"),
    *("東京都", "タワー", "한국", "\n", "\n\n", "\t", "\xa0", ", ", " ", " ", " ", " ", " "),
]
REGEX_TOKENS = [
    *(escape_regex(piece) for word in WORDS if "\n" not in word for piece in (word, word[1:], word[:-1]) if piece),
    *(r"\s", r"\s*", r"\W+", r"\w+", r"\d", r"\b", r"\B", r"\<", r"\>", r"\b{start}", r"\b{end-half}", r"\A", r"\z"),
    *(".", "^", "$", "[^r]", "[rR]", "[a-c]", "[ ,]", "[[:alpha:]]", r"[\w&&[^a]]", r"[]a]", r"\pL", r"\p{Han}"),
    *(r"\x72", r"\x{e9}", "(?i)", "(?-i)", "(?s).", "(?x) r e ", r"(?-u:\b)", "(?-m)$", "k", "s", "σ", "ss"),
]
QUANTIFIERS = ["?", "*", "+", "{2}", "{0,2}", "{1,}", "+?", "??", "{1}+", "?+", "{0}", "{ 1 }"]
PATTERNS = st.recursive(
    st.sampled_from(REGEX_TOKENS),
    lambda inner: (
        st.lists(inner, min_size=2, max_size=4).map("".join)
        | st.lists(inner, min_size=2, max_size=3).map(lambda parts: f"({'|'.join(parts)})")
        | st.tuples(inner | inner.map("(?:{})".format), st.sampled_from(QUANTIFIERS)).map("".join)
    ),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def view_and_lines(isolated, tmp_path_factory):
    """A view of 63 files in three segments, and a table of every line of their stored text."""
    rng = random.Random(0)
    root = tmp_path_factory.mktemp("mixed")
    corpus = Corpus(root / "corpus")
    for batch in range(3):
        texts = {f"{n:02}-{batch}.txt": "".join(rng.choices(WORDS, k=rng.randrange(1, 25))) for n in range(20)}
        texts[f"long-{batch}.txt"] = f"{'long' * 10 ** (2 * batch) * 2}tail{batch} rent"
        run_ingest(corpus, write_tree(root / "docs", texts), vectors=False)
    view = corpus.view()
    documents = [view.read_document_at(row) for row in view.select_files().rows]
    lines = [
        (document.path, number, line)
        for document in documents
        if document.markdown
        for number, line in enumerate(document.markdown.removesuffix("\n").split("\n"), 1)
    ]
    return view, pl.DataFrame(lines, ["path", "line", "text"], orient="row")


def list_grep_matches(view, pattern, **options):
    return [
        (hit.path, match.line, match.text)
        for hit in view.grep(pattern, all=True, **options).items
        for match in hit.matches
    ]


@settings(max_examples=400)
@given(PATTERNS, st.booleans())
@example("glongtail2 r", False)
@example(r"\bm\b", False)
@example("ra{1}+y|a{1}+ ", False)
def test_grep_equals_a_linear_scan_of_every_line(view_and_lines, pattern, ignore_case):
    view, lines = view_and_lines
    assume(normalize_text(pattern) == pattern)
    try:
        expected = lines.filter(pl.col("text").str.contains("(?i)" * ignore_case + pattern))
    except pl.exceptions.ComputeError:
        assume(False)
    assert list_grep_matches(view, pattern, ignore_case=ignore_case) == expected.rows()


@settings(max_examples=150)
@given(st.data())
def test_grep_finds_any_substring_of_a_line(view_and_lines, data):
    view, lines = view_and_lines
    path, number, line = data.draw(st.sampled_from([row for row in lines.rows() if row[2]]))
    start = data.draw(st.integers(0, len(line) - 1))
    assert (path, number, line) in list_grep_matches(
        view, line[start : start + data.draw(st.integers(1, 30))], fixed=True
    )


@pytest.mark.skipif(not shutil.which("rg"), reason="needs ripgrep")
def test_grep_equals_ripgrep_on_the_exported_markdown(view_and_lines, tmp_path):
    view, lines = view_and_lines
    write_tree(tmp_path, {path[1:]: view.read(path, all=True).markdown for path in lines["path"].unique()})
    for pattern in [
        "ent",
        r"\brent\b",
        "^$",
        r"t\s+\S",
        "(?i)straße|ΟΔΟΣ",
        "京都?",
        r"\d{4}",
        "AT&T$",
        r"[^\w ]{2}",
        "tail",
    ]:
        command = ["rg", "--no-config", "--line-number", "--sort=path", "--", pattern, "docs"]
        output = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout.decode()
        assert [f"{path[1:]}:{n}:{line}" for path, n, line in list_grep_matches(view, pattern)] == output.split("\n")[
            :-1
        ]


def test_case_insensitive_equivalents_normalize_identically():
    characters = pl.Series([chr(code) for code in range(sys.maxunicode) if not 0xD800 <= code < 0xE000])
    cased = characters.filter(characters.str.contains(r"\p{Cased}"))
    table = pl.DataFrame(
        {"one": cased, "indexed": normalize_texts(cased), "other": [cased.str.join("").item()] * len(cased)}
    )
    pairs = table.with_columns(pl.col("other").str.extract_all("(?i)" + pl.col("one"))).explode("other")
    assert pairs.height > 2 * 2000
    assert pairs["indexed"].equals(normalize_texts(pairs["other"]))


@pytest.mark.parametrize("pattern", ["arenta", r"(?i)\bAT&T\s+\w+", "(東京|x-ray).*2024", r"5\.0[, ]+"])
def test_word_index_excludes_most_documents(view_and_lines, pattern):
    segment = view_and_lines[0].segments[0]
    assert (
        len(segment.word_index.find_candidate_rows(plan_regex(pattern).index_query))
        < segment.manifest.document_count / 2
    )


def test_splitting_long_documents_into_lines_does_not_change_results(view_and_lines, monkeypatch):
    patterns = ["^$", r"t\s", "rent$", r"\Aa"]
    expected = [list_grep_matches(view_and_lines[0], pattern) for pattern in patterns]
    monkeypatch.setattr(file_search, "_MAX_UNSPLIT_BYTES", 60)
    assert [list_grep_matches(view_and_lines[0], pattern) for pattern in patterns] == expected


def test_only_the_ends_of_a_literal_match_partial_words():
    (phrase,) = build_phrases(["nge OF-contr"])
    assert phrase.words == (("nge", True, False), ("of", False, False), ("contr", False, True))


def test_early_termination_omits_total_and_cursors_cover_all_results(view_and_lines, monkeypatch):
    view, _ = view_and_lines
    all_paths = [hit.path for hit in view.grep("r", all=True).items]
    assert view.grep("r", limit=3, cursor=view.grep("r", limit=3).next).total == len(all_paths)
    monkeypatch.setattr(file_search, "_MAX_COUNTED_BYTES", 0)
    pages = [view.grep("r", limit=3)]
    while pages[-1].next:
        pages.append(view.grep("r", limit=3, cursor=pages[-1].next))
    assert [hit.path for page in pages for hit in page.items] == all_paths
    assert {page.total for page in pages} == {None} and "not counted" in pages[0].render()
    assert view.grep("r", limit=3, total=True).total == len(all_paths)


def test_slow_or_unsupported_pattern_is_rejected(view_and_lines):
    view, _ = view_and_lines
    for pattern, cause in [("(a{100}){100}", "repeats"), (r"(a)\1", "backreferences"), ("(?=a)", "look-around")]:
        with pytest.raises(BadRequestError, match=cause):
            view.grep(pattern)
    assert view.grep("(o*n*g*l*)*z").total == 0
    with pytest.raises(BadRequestError, match="ran past"):
        Corpus(view.uri, grep_seconds=1e-9).view().grep(r"\w")


def test_matches_include_page_and_context(view_of):
    view = view_of({"a.pdf": make_pdf("Nothing here.", "The needle is here."), "b.txt": "one\ntwo needle\nthree"})
    in_pdf, in_text = (hit.matches[0] for hit in view.grep("needle", context=1).items)
    assert in_pdf.page == 2
    assert (in_text.line, in_text.before, in_text.after) == (2, ["one"], ["three"])


def test_long_line_is_truncated_around_match_and_extra_matches_are_counted(view_of):
    (hit,) = view_of({"a.txt": ("é" * 5000 + " needle " + "y" * 5000 + "\n") * 30}).grep("needle").items
    assert (len(hit.matches), hit.match_count) == (10, 30)
    assert "needle" in hit.matches[0].text and len(hit.matches[0].text) < 500


def test_fixed_string_is_literal_and_invalid_regex_is_explained(view_of):
    view = view_of({"a.txt": "costs $5 (net) -- a&&b"})
    assert view.grep("$5 (net) -- a&&b", fixed=True).total == 1
    with pytest.raises(BadRequestError, match="unclosed group"):
        view.grep("(net")
