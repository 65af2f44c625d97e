import posixpath

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corpuscle import Corpus
from corpuscle.query.tools.links import list_links
from corpuscle.schemas.errors import BadArgumentsError
from tests.support.files import make_pdf, write_tree
from tests.support.inline import run_ingest


def get_targets(view, path, **options):
    return {item.text: item.target for item in list_links(view, path, all=True, **options).items}


def test_links_resolve_like_static_site_urls(view_of):
    page = (
        "[plain](b.md) [anchor](b.md#part) [up](../top.md) [bare](b) [built](b.html) [folder](../api/) "
        "[rooted](/api/calls) [spaced](two%20words.md) [index](../api/index.html) [no index](../img) "
        "[gone](c.md) [too far](../../../../top.md) [[Calls]] [[No Such Page]] <a href='b.md?x=1'>html</a>"
    )
    others = ["guide/b.md", "guide/two words.md", "top.md", "api/README.md", "api/calls.md", "img/a.txt"]
    view = view_of({"guide/a.md": page, **{name: f"text of {name}." for name in others}})
    assert get_targets(view, "/docs/guide/a.md") == {
        **dict.fromkeys(["plain", "anchor", "bare", "built", "html"], "/docs/guide/b.md"),
        **dict.fromkeys(["folder", "index"], "/docs/api/README.md"),
        **dict.fromkeys(["rooted", "Calls"], "/docs/api/calls.md"),
        **dict.fromkeys(["gone", "too far", "No Such Page"]),
        "up": "/docs/top.md",
        "spaced": "/docs/guide/two words.md",
        "no index": "/docs/img",
    }


DEALS = {
    "acme/agreements/spa.md": "# Share Purchase Agreement\n\nSee Exhibit A, Exhibit B and the Escrow Agreement.\n"
    "Also the Side Letter, budget_2024.txt, invoice INV-2024-007 and Order No. 5512.",
    "acme/exhibits/ExhibitA_prices.txt": "prices of acme.",
    "acme/03 escrow.md": "# ESCROW AGREEMENT\n\nUnder the Purchase Agreement. This Escrow Agreement binds.",
    "acme/finance/budget_2024.txt": "sums.",
    "globex/spa.md": "# Share Purchase Agreement\n\nSee Exhibit A and Exhibit B.",
    "globex/exhibits/b.md": "# Exhibit B - Plans\n\nplans of globex.",
    "globex/side.md": "# Side Letter\n\nterms.",
    "acme/finance/po 5512.txt": "bolts.",
    "billing/march/INV-2024-007.txt": "ten dollars.",
}


def test_names_resolve_within_the_same_deal_directory(view_of):
    view = view_of(DEALS)
    assert get_targets(view, "/docs/acme/agreements/spa.md") == {
        "Exhibit A": "/docs/acme/exhibits/ExhibitA_prices.txt",
        "Exhibit B": None,
        "Escrow Agreement": "/docs/acme/03 escrow.md",
        "Side Letter": None,
        "budget_2024.txt": "/docs/acme/finance/budget_2024.txt",
        "Order No. 5512": "/docs/acme/finance/po 5512.txt",
        "INV-2024-007": "/docs/billing/march/INV-2024-007.txt",
    }
    assert get_targets(view, "/docs/globex/spa.md") == {"Exhibit A": None, "Exhibit B": "/docs/globex/exhibits/b.md"}
    assert get_targets(view, "/docs/acme/03 escrow.md") == {"Purchase Agreement": "/docs/acme/agreements/spa.md"}


def test_links_lists_backlinks_dead_links_orphans_hubs_and_suggestions(view_of):
    view = view_of(
        {
            **DEALS,
            "globex/notes.md": "[old](drafts/side.md) [typo](nottes2.md) on Harbour Works",
            "globex/notes2.md": "# Harbour Works",
        }
    )
    assert [item.path for item in list_links(view, "/docs/globex/exhibits/b.md", back=True).items] == [
        "/docs/globex/spa.md"
    ]
    assert get_targets(view, "/docs/acme", dead=True) == {"Exhibit B": None, "Side Letter": None}
    assert list_links(view, folder="/docs/acme", orphans=True).items == []
    assert "/docs/globex/side.md" in [item.path for item in list_links(view, orphans=True).items]
    assert list_links(view, hubs=True).items[0].path == "/docs/acme/agreements/spa.md"
    suggestions = {
        (item.path, item.target, item.reason) for item in list_links(view, "/docs/globex", suggest=True).items
    }
    assert suggestions >= {
        ("/docs/globex/notes.md", "/docs/globex/side.md", "dead reference"),
        ("/docs/globex/notes.md", "/docs/globex/notes2.md", "dead reference"),
        ("/docs/globex/spa.md", "/docs/globex/side.md", "orphan"),
    }
    with pytest.raises(BadArgumentsError, match="at most one"):
        list_links(view, dead=True, hubs=True)


def test_unlinked_title_mention_is_suggested(view_of):
    view = view_of(
        {"a.md": "We met at Harbour Works today.", "b.md": "# Harbour Works\n\nA yard.", "c.md": "# Harbour"}
    )
    assert get_targets(view, "/docs/a.md", suggest=True) == {"Harbour Works": "/docs/b.md"}


def test_exhibit_resolves_within_the_same_document_first(view_of):
    view = view_of(
        {
            "lease.pdf": make_pdf("The rent is in Exhibit A.", "EXHIBIT A", "Ten dollars a day."),
            "loan.md": "# Loan Agreement\n\nText.\n\n## Annex 2\n\nRates.",
            "exhibit-a.txt": "of something else.",
            "memo.txt": "as in Annex 2 to the Loan Agreement.",
            "note.txt": "as in Annex 2.",
        }
    )
    (inner,) = list_links(view, "/docs/lease.pdf").items
    assert (inner.target, inner.page, inner.target_page) == ("/docs/lease.pdf", 1, 2)
    assert set(get_targets(view, "/docs/memo.txt").values()) == {"/docs/loan.md"}
    assert get_targets(view, "/docs/note.txt") == {"Annex 2": None}


def test_ambiguous_name_lists_candidates_unless_they_are_identical_copies(view_of):
    view = view_of(
        {
            "a.txt": "see the Loan Agreement and the Side Letter.",
            **{f"{bank}.md": f"# Loan Agreement\n\nwith {bank}" for bank in ("north", "south")},
            **dict.fromkeys(["x.md", "y.md"], "# Side Letter\n\nterms"),
        }
    )
    loan, letter = list_links(view, "/docs/a.txt").items
    assert (loan.state, loan.target, loan.candidates) == ("ambiguous", None, ["/docs/north.md", "/docs/south.md"])
    assert letter.target == "/docs/x.md"
    assert list_links(view, dead=True).items == []


def test_references_update_after_renames_and_deletions(corpus, tmp_path):
    docs = write_tree(tmp_path / "docs", {"a.md": "[b](b.md), the Escrow Agreement.", "b.md": "# Escrow Agreement"})
    run_ingest(corpus, docs, vectors=False)
    (docs / "b.md").rename(docs / "c.md")
    run_ingest(corpus, docs, vectors=False)
    assert get_targets(corpus.view(), "/docs/a.md") == {"b": None, "Escrow Agreement": "/docs/c.md"}
    (docs / "c.md").unlink()
    run_ingest(corpus, docs, vectors=False, allow_mass_delete=True)
    assert get_targets(corpus.view(), "/docs/a.md") == {"b": None, "Escrow Agreement": None}
    assert set(get_targets(corpus.view(snapshot=1), "/docs/a.md").values()) == {"/docs/b.md"}


def test_corpus_without_references_has_only_orphans(view_of):
    view = view_of({"a.txt": "plain words.", "b.bin": b"\0\1"})
    assert [list_links(view, **{flag: True}).total for flag in ("back", "dead", "hubs", "suggest", "orphans")] == [
        0
    ] * 4 + [1]


PATHS = st.lists(st.sampled_from("xy"), max_size=2).flatmap(
    lambda directories: st.sampled_from(["a.md", "b.md"]).map(lambda name: "/".join([*directories, name]))
)
HREFS = st.tuples(st.lists(st.sampled_from(["../", "./", "x/", "y/"]), max_size=4), PATHS).map(
    lambda pair: "".join(pair[0]) + pair[1]
)


@settings(max_examples=8)
@given(st.dictionaries(PATHS, st.lists(HREFS, max_size=12), min_size=4))
def test_relative_links_agree_with_posixpath_normpath(tmp_path_factory, site):
    directory = tmp_path_factory.mktemp("site")
    corpus = Corpus(directory / "corpus")
    pages = {name: "page " + " ".join(f"[t]({href})" for href in hrefs) for name, hrefs in site.items()}
    run_ingest(corpus, write_tree(directory / "docs", pages), vectors=False)
    paths = {f"/docs/{name}" for name in site}
    expected_targets = {
        (f"/docs/{name}", href): posixpath.normpath(f"/docs/{name}/../{href}") for name in site for href in site[name]
    }
    actual_targets = {(item.path, item.href): item.target for item in list_links(corpus.view(), all=True).items}
    assert actual_targets == {link: target if target in paths else None for link, target in expected_targets.items()}
