import os
from datetime import datetime

import pytest

from corpuscle.access.permissions import Access
from corpuscle.corpus.view import View
from corpuscle.schemas.errors import NotFoundError
from tests.support.files import write_tree
from tests.support.inline import run_ingest

NAMES = ["hr/pay.txt", "hr/2024/q1.txt", "hr-old/pay.txt", "hr.txt", "Legal/A (v2) [final].TXT", "Legal/b.md"]


@pytest.fixture
def view(view_of):
    return view_of({**{name: f"text of {name}" for name in NAMES}, "copy.txt": "text of hr.txt"})


def list_paths(listing):
    return [item.path.removeprefix("/docs/") for item in listing.items]


def test_ls_lists_directories_then_files_with_totals(view):
    listing = view.ls("docs/")
    assert list_paths(listing) == ["Legal", "hr", "hr-old", "copy.txt", "hr.txt"]
    assert [item.files for item in listing.items] == [2, 2, 1, None, None]
    assert list_paths(view.ls("/docs/hr")) == ["hr/2024", "hr/pay.txt"]
    assert list_paths(view.ls("/docs/hr.txt")) == ["hr.txt"]


def test_ls_cursor_pages_return_each_entry_once(view):
    listed_paths = []
    cursor = None
    while cursor or not listed_paths:
        page = view.ls("/docs", limit=2, cursor=cursor)
        listed_paths = listed_paths + list_paths(page)
        cursor = page.next
    assert listed_paths == list_paths(view.ls("/docs", limit=2, all=True))


def test_tree_respects_limit_and_reports_omitted_entries(view):
    assert list_paths(view.tree("/docs/hr")) == ["hr/2024", "hr/2024/q1.txt", "hr/pay.txt"]
    truncated = view.tree("/docs", limit=6)
    assert (len(truncated.items), truncated.total) == (6, None)
    assert "left out" in truncated.render()


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("/docs/*.txt", ["copy.txt", "hr.txt"]),
        ("/docs/hr/**", ["hr/2024/q1.txt", "hr/pay.txt"]),
        ("/docs/**/hr.txt", ["hr.txt"]),
        ("pay.tx?", ["hr-old/pay.txt", "hr/pay.txt"]),
        ("Legal/*.{MD,txt}", ["Legal/A (v2) [final].TXT", "Legal/b.md"]),
        ("legal/*", []),
        ("Legal/[!a-z]*", ["Legal/A (v2) [final].TXT"]),
        ("*(v2) \\[final\\]*", ["Legal/A (v2) [final].TXT"]),
        ("{unclosed[", []),
    ],
)
def test_glob_returns_matching_paths(view, pattern, expected):
    assert list_paths(view.glob(pattern)) == expected


def test_find_matches_file_names_but_not_directory_names(view):
    assert list_paths(view.find("HR")) == ["hr.txt"]
    assert list_paths(view.find("[final] a")) == ["Legal/A (v2) [final].TXT"]
    assert list_paths(view.find("pay*", folder="/docs/hr")) == ["hr/pay.txt"]


def test_locate_returns_copies_or_paths_containing_the_substring(view):
    assert list_paths(view.locate("/docs/hr.txt")) == ["hr.txt", "copy.txt"]
    assert list_paths(view.locate("HR/2024")) == ["hr/2024/q1.txt"]


def test_unknown_path_error_suggests_the_most_similar_path(view):
    with pytest.raises(NotFoundError, match=r"no such path: /docs/legal/b\.md; did you mean /docs/Legal\?"):
        view.read("/docs/legal/b.md")


def test_ls_summarizes_directory_and_sorts_by_date_or_size(corpus, tmp_path):
    docs = write_tree(tmp_path / "docs", {"a.txt": "x" * 30, "b/c.md": "y" * 20, "README.md": "Deals."})
    for name, year in (("a.txt", 2020), ("b/c.md", 2022), ("README.md", 2021)):
        timestamp = datetime(year, 6, 1).timestamp()
        os.utime(docs / name, (timestamp, timestamp))
    run_ingest(corpus, docs, vectors=False)
    view = corpus.view()
    listing = view.ls("/docs")
    assert (listing.files, listing.size, listing.types, listing.modified.year) == (3, 56, {"md": 2, "txt": 1}, 2022)
    assert listing.description == "Deals."
    assert list_paths(view.ls("/docs", sort="date")) == ["b", "README.md", "a.txt"]
    assert list_paths(view.ls("/docs", sort="size", reverse=True, limit=2)) == ["README.md", "b"]
    assert list_paths(view.tree("/docs", sort="size")) == ["a.txt", "b", "b/c.md", "README.md"]


def test_restricted_view_lists_only_its_roots_and_empty_directories(view):
    restricted_view = View(
        view.store, view.settings, view.snapshot, Access("dana", False, ("/docs/hr", "/home/d"), ("/home/d",))
    )
    expected = ["/docs", "hr", "hr/2024", "hr/2024/q1.txt", "hr/pay.txt", "/home", "/home/d"]
    assert list_paths(restricted_view.tree(depth=9)) == expected
    assert (restricted_view.ls("/home/d").total, restricted_view.ls().files, restricted_view.grep("text").total) == (
        0,
        2,
        2,
    )
    empty_view = View(view.store, view.settings, view.snapshot, Access("eli", False, ()))
    listings = (
        empty_view.ls(),
        empty_view.tree(),
        empty_view.glob("*"),
        empty_view.find("a"),
        empty_view.grep("text", type="txt", since=2020),
    )
    assert [listing.total for listing in (*listings, empty_view.search("text", mode="keyword"))] == [0] * 6
    assert (empty_view.status().files, empty_view.status().sources) == (0, {})


def test_nfd_file_name_is_found_by_its_nfc_form(view_of):
    view = view_of({"Jose\u0301/cafe\u0301.txt": "rent"})
    stored_paths = ["Jose\u0301/cafe\u0301.txt"]
    assert view.read("/docs/Jos\xe9/caf\xe9.txt").markdown == "rent"
    assert (
        list_paths(view.find("CAF\xc9"))
        == list_paths(view.locate("jos\xe9/"))
        == list_paths(view.match("name:caf\xe9"))
        == stored_paths
    )
    assert (
        list_paths(view.glob("/docs/Jos\xe9/*"))
        == list_paths(view.glob("caf\xe9*", folder="/docs/Jos\xe9"))
        == stored_paths
    )
