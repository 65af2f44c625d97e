import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpuscle.schemas.errors import BadRequestError, UnavailableError
from tests.support.files import make_pdf


@pytest.mark.parametrize(
    ("mode", "query", "name"),
    [
        ("keyword", "Quillon", "escrow-agreement.pdf"),
        ("semantic", "refrigeration machinery is worn out", "site-survey.html"),
        ("hybrid", "can a customer leave after a change of control?", "disclosure-letter.docx"),
    ],
)
def test_each_mode_finds_its_document(deal_room, mode, query, name):
    assert deal_room.view().search(query, mode=mode).items[0].path.endswith(name)


def test_snippet_highlights_matching_words(view_of):
    (hit,) = (
        view_of({"a.txt": "Filler words. " * 50 + "The Tenants repaired it. " + "More filler. " * 9})
        .search("tenant repairs")
        .items
    )
    assert [hit.snippet[start:end] for start, end in hit.highlights] == ["Tenants", "repaired"]
    assert "**Tenants repaired**" in hit.render()


def test_long_document_yields_one_hit_unless_ranked_per_page(view_of):
    view = view_of(
        {"long.pdf": make_pdf(*(f"Rent rent rent, on sheet {n}." for n in range(80))), "b.txt": "rent " + "other " * 90}
    )
    assert [hit.path for hit in view.search("rent").items] == ["/docs/long.pdf", "/docs/b.txt"]
    assert len({hit.page for hit in view.search("rent", per="page", top=5).items}) == 5


@pytest.mark.parametrize("mode", ["keyword", "semantic"])
def test_directory_filter_applies_before_ranking_and_hides_outside_copies(view_of, mode):
    noise = {f"a/{n}.txt": f"rent rent {n}" for n in range(70)}
    view = view_of(
        {**noise, "a/twin.txt": "The rent and much else.", "b/lease.txt": "The rent and much else."}, vectors=True
    )
    (hit,) = view.search("rent", folder="/docs/b", mode=mode).items
    assert (hit.path, hit.copies) == ("/docs/b/lease.txt", [])


def test_query_operators_are_literal_and_cjk_text_is_found(view_of):
    view = view_of({"a.txt": "rent is due", "b.txt": "本社は東京にあります"})
    assert view.search('rent: AND ("').items[0].path == "/docs/a.txt"
    assert view.search("東京").items[0].path == "/docs/b.txt"
    assert view.search("?!").items == []


def test_without_vectors_hybrid_adds_note_and_semantic_raises(view_of):
    view = view_of({"a.txt": "rent"})
    assert "0% of the scope has vectors" in view.search("rent").render()
    with pytest.raises(BadRequestError, match="has vectors yet"):
        view.search("rent", mode="semantic")


def list_paths(result):
    return [hit.path.removeprefix("/docs/") for hit in result.items]


def test_path_distinguishes_documents_with_the_same_template(view_of):
    files = {
        f"{name}/lease.txt": f"The rent is {n} dollars a month."
        for n, name in enumerate(["Initech", "BestBuy", "acme"])
    }
    view = view_of(files, vectors=True)
    assert list_paths(view.search("what rent does Acme pay?"))[0] == "acme/lease.txt"
    assert list_paths(view.search("what rent does Best Buy pay?"))[0] == "BestBuy/lease.txt"


def test_names_mode_matches_names_and_titles_only(view_of):
    view = view_of(
        {"a.md": "# Travel policy\n\nTrains.", "b.md": "We travel by policy.", "TravelPlan2024.bin": b"\0\1"}
    )
    assert list_paths(view.search("travel policies", mode="names")) == ["a.md", "TravelPlan2024.bin"]
    assert view.search("2024", mode="names").items[0].status == "unsupported"
    assert view.search("trains", mode="names").items == []


def test_document_name_terms_do_not_affect_page_ranking(view_of):
    def build_contract(party):
        return make_pdf(
            f"Supply Agreement between {party} Holdings and Northwind Traders.",
            "Prices are reviewed each year.",
            "Either side may terminate on ninety days of notice.",
        )

    view = view_of({"1.pdf": build_contract("Zephyr"), "2.pdf": build_contract("Quillon")}, vectors=True)
    query = "In the Supply Agreement between Quillon Holdings and Northwind Traders. How can it be ended early?"
    (hit,) = view.search(query, per="page", top=1).items
    assert (hit.path, hit.page) == ("/docs/2.pdf", 3)
    assert view.search(query, per="page", rerank=False).items[0].page == 1
    assert view.read(hit.path, chars=f"{hit.start + 1}:{hit.end}").markdown.endswith("days of notice.")


def test_reference_is_followed_one_hop_within_the_selection(view_of):
    noise = {f"deal/{n}.txt": f"Note {n} on the fee for parking." for n in range(8)}
    files = {"deal/spa.txt": "The break fee is set out in Exhibit C.", "deal/exhibits/exhibit-c.txt": "USD 40,000."}
    view = view_of(noise | files)
    first, second, *_ = view.search("break fee").items
    assert (first.path, second.path) == ("/docs/deal/spa.txt", "/docs/deal/exhibits/exhibit-c.txt")
    assert (second.via, second.backlinks, second.status) == (first.path, 1, "ok")
    assert "deal/exhibits/exhibit-c.txt" not in list_paths(view.search("break fee", glob="!**/exhibits/**"))


@pytest.mark.parametrize("mode", ["hybrid", "keyword"])
def test_versions_are_grouped_under_the_newest_match(view_of, mode):
    body = " ".join(f"Rule {n} covers travel case {n * n}." for n in range(20))
    suffixes = {
        "policy-v1.txt": "Telegrams are paid.",
        "policy-v2.txt": "Fax is paid.",
        "policy-v3.txt": "Calls and data are paid.",
    }
    view = view_of({"other.txt": "Some travel.", **{name: f"{body} {end}" for name, end in suffixes.items()}})
    result = view.search("travel rule", mode=mode, top=2)
    assert list_paths(result) == ["policy-v3.txt", "other.txt"]
    assert [version.path for version in result.items[0].versions] == ["/docs/policy-v2.txt", "/docs/policy-v1.txt"]
    (old,) = view.search("telegrams", mode=mode).items
    assert (old.path, [version.newer for version in old.versions]) == ("/docs/policy-v1.txt", [True, True])
    assert view.search("travel rule", mode=mode, glob="*v1*").items[0].versions == []


def test_equal_scores_are_ordered_by_recency(view_of):
    view = view_of(
        {"a 2019.txt": "Prices rose by two.", "b 2024.txt": "Prices rose by six.", "c 2021.txt": "Prices rose by ten."}
    )
    assert list_paths(view.search("prices")) == ["b 2024.txt", "c 2021.txt", "a 2019.txt"]


def test_cross_encoder_ranks_the_answering_passage_first(view_of):
    view = view_of(
        {
            "a.txt": "People in Berlin live, many people live, how Berlin lives.",
            "b.txt": "Berlin has a population of 3.5 million people.",
        }
    )
    query = "How many people live in Berlin?"
    assert list_paths(view.search(query, mode="keyword"))[0] == "a.txt"
    assert list_paths(view.search(query, mode="keyword", cross_encoder=True))[0] == "b.txt"


@given(
    st.lists(
        st.sampled_from(["escrow", "the", "Exhibit B", "Site Survey", "price", "2025", "?", "é", "東京", "_", "."]),
        min_size=1,
    ),
    st.sampled_from(["hybrid", "keyword", "semantic", "names"]),
    st.sampled_from(["document", "page"]),
    st.sampled_from(["/", "/examples/agreements", "/examples/README.md"]),
)
def test_any_query_returns_distinct_selected_hits_in_score_order(deal_room, words, mode, per, folder):
    hits = deal_room.view().search(" ".join(words), folder, top=4, mode=mode, per=per).items
    assert len({(hit.path, hit.page if per == "page" else 0) for hit in hits}) == len(hits) <= 4
    assert all(hit.path.startswith(folder) for hit in hits)
    assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)


def test_possessive_suffix_is_not_a_query_term(view_of):
    hit = view_of({"a.txt": "The seller's law is that of the state."}).search("state's law", mode="keyword").items[0]
    assert [hit.snippet[start:end] for start, end in hit.highlights] == ["law", "state"]


def test_unreadable_index_error_suggests_reindexing(view_of, monkeypatch):
    def raise_version_error(directory):
        raise ValueError("Index version unsupported")

    view = view_of({"a.txt": "words"})
    monkeypatch.setattr("corpuscle.index.archive.open_index", raise_version_error)
    with pytest.raises(UnavailableError, match="compact --reindex"):
        view.search("words", mode="keyword")
