import pytest

from corpuscle.query.metadata.summaries import get_directory_description, summarize_files
from corpuscle.schemas.errors import BadRequestError
from tests.support.files import make_pdf, write_tree
from tests.support.inline import run_ingest

LINES = "".join(f"line {n}\n" for n in range(1, 101))


@pytest.fixture
def view(view_of):
    return view_of(
        {"a.txt": LINES, "b.pdf": make_pdf("", "Second sheet.", "Third sheet."), "c.pdf": make_pdf("x")[:300]}
    )


@pytest.mark.parametrize(
    ("lines", "first", "last"), [("2:3", 2, 3), ("99:", 99, 100), (":2", 1, 2), ("7", 7, 7), ("99:500", 99, 100)]
)
def test_line_ranges_include_both_ends(view, lines, first, last):
    result = view.read("/docs/a.txt", lines=lines)
    assert result.markdown == "".join(f"line {n}\n" for n in range(first, last + 1))
    assert result.lines == (first, last)


@pytest.mark.parametrize("lines", ["0:3", "5:2", "101", "x", "1:2:3"])
def test_invalid_line_range_is_rejected(view, lines):
    with pytest.raises(BadRequestError, match="line"):
        view.read("/docs/a.txt", lines=lines)


def test_read_cursor_pages_return_the_full_text_once(view):
    text = ""
    cursor = None
    while cursor or not text:
        result = view.read("/docs/a.txt", max_chars=100, cursor=cursor)
        text = text + result.markdown
        cursor = result.next
    assert text == LINES


def test_read_selects_text_by_page_and_by_pattern(view):
    assert view.read("/docs/b.pdf", pages="3").markdown.strip() == "Third sheet."
    assert view.read("/docs/a.txt", grep="5$", lines="10:30").markdown == "line 15\nline 25"


def test_read_reports_status_of_unreadable_file(view):
    assert "corrupt" in view.read("/docs/c.pdf").render()


def test_preview_shows_the_first_page_that_has_text(view):
    items = view.preview("/docs", max_chars=20).items
    assert [(item.markdown, item.cut) for item in items] == [
        ("line 1\nline 2", True),
        ("Second sheet.", True),
        ("", False),
    ]


MANUAL = (
    "# Manual\n\nIntro.\n\n## 1. Setup\n\nPlug in.\n\n### Cables\n\n```\n# no heading\n```\n"
    "\n## 2. Daily use\n\nPress.\n"
)


def test_read_selects_by_section_character_range_and_tail(view_of):
    view = view_of({"m.md": MANUAL})
    assert view.read("/docs/m.md", section="setup").markdown == MANUAL[MANUAL.index("## 1") : MANUAL.index("## 2")]
    assert view.read("/docs/m.md", section="2-daily-use").lines == (15, 17)
    assert view.read("/docs/m.md", chars="3:8").markdown == "Manual"
    assert view.read("/docs/m.md", tail=1).markdown == "Press.\n"
    assert view.read("/docs/m.md", tail=99).markdown == MANUAL
    with pytest.raises(BadRequestError, match="did you mean 'Cables'"):
        view.read("/docs/m.md", section="Cabels")
    with pytest.raises(BadRequestError, match="only one of"):
        view.read("/docs/m.md", section="Cables", tail=3)


def test_read_includes_title_outline_references_and_backlinks(view_of):
    view = view_of({"m.md": MANUAL + "See Appendix C.", "README.md": "# Kit\n\nAll about the [kit](m.md).\n\nMore."})
    result = view.read("/docs/m.md", lines="1:3")
    assert result.title == "Manual"
    assert [(heading.title, heading.line) for heading in result.outline] == [
        ("Manual", 1),
        ("1. Setup", 5),
        ("Cables", 9),
        ("2. Daily use", 15),
    ]
    assert "Refers to: Appendix C -> missing\n  Referred to by: /docs/README.md" in result.render()
    assert view.read("/docs/m.md", briefing=False).backlinks == []
    assert summarize_files(view, [1]) == [("Manual", "ok", 1)]
    assert get_directory_description(view, "/docs") == "Kit — All about the kit."


def test_versions_require_similar_name_and_similar_text(view_of):
    def build_lease_text(suffix):
        return " ".join(f"Clause {n} binds the tenant in way {n * n}." for n in range(40)) + suffix

    view = view_of(
        {
            "lease v10.txt": build_lease_text("ten"),
            "lease_v9.txt": build_lease_text("nine"),
            "old/lease.txt": build_lease_text("one"),
            "lease 2020.txt": "Quite another text.",
            "lease-jones.txt": build_lease_text("jones"),
        }
    )
    versions = view.read("/docs/lease_v9.txt").versions
    assert [(version.path, version.newer) for version in versions] == [
        ("/docs/lease v10.txt", True),
        ("/docs/old/lease.txt", False),
    ]
    assert view.read("/docs/lease-jones.txt").versions == []


def test_history_follows_edits_and_renames(corpus, tmp_path):
    docs = write_tree(tmp_path / "docs", {"a.txt": "one", "still.txt": "same"})
    for step in (
        lambda: None,
        lambda: (docs / "a.txt").write_text("second"),
        lambda: (docs / "a.txt").rename(docs / "b.txt"),
    ):
        step()
        run_ingest(corpus, docs, vectors=False)
    assert [
        (change.snapshot, change.change, change.former) for change in corpus.view().read("/docs/b.txt").history
    ] == [
        (3, "renamed", "/docs/a.txt"),
        (2, "changed", None),
        (1, "added", None),
    ]
    assert [change.snapshot for change in corpus.view().read("/docs/still.txt").history] == [1]
    assert [change.snapshot for change in corpus.view(snapshot=2).read("/docs/a.txt").history] == [2, 1]


def test_a_zero_width_space_does_not_hide_a_word(view_of):
    assert view_of({"a.txt": "A mer\u200bger."}).read("/docs/a.txt").markdown == "A merger."


def test_cached_offsets_of_long_document_give_identical_results(view_of, monkeypatch):
    text = "".join(f"# Part {n} é𝄞\n\nSee Exhibit {'ABC'[n % 3]}.\n\n" for n in range(40)) + "## Exhibit B\n\nthe end"
    view = view_of({"long.md": text})

    def run_reads():
        calls = [{"lines": "1:3"}, {"lines": "77:80"}, {"tail": 2}, {"section": "Part 31"}, {"grep": "Exhibit C"}]
        return [view.read("/docs/long.md", **call) for call in calls], view.search("end", mode="keyword")

    expected = run_reads()
    for module in ("segments.document", "context"):
        monkeypatch.setattr(f"corpuscle.query.{module}.LONG_TEXT_CHARS", 10)
    assert run_reads() == expected
    assert expected[0][1].markdown.startswith("# Part 19 é𝄞")
