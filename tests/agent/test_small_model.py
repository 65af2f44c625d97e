import pytest

from corpuscle import Corpus
from corpuscle.agent.small_model.explorer import strip_markdown
from tests.support.chat import ScriptedModel
from tests.support.models import TINY_CHAT_MODEL


def build_small_model(text):
    model = ScriptedModel({"answer": text})
    model.small = True
    return model


@pytest.mark.parametrize(
    ("text", "status"), [("$1,200,000", "answered"), ("$1,300,000", "unsupported"), ("Gold bars", "unsupported")]
)
def test_selected_quote_contains_answer(deal_room, text, status):
    result = deal_room.view().ask("How much is deposited in escrow?", model=build_small_model(text))
    assert result.status == status
    assert "$1,200,000" in result.citations[0].quote


def test_bare_number_gets_notation_of_quote(deal_room):
    assert (
        deal_room.view().ask("How much is deposited in escrow?", model=build_small_model('"1200000"')).answer
        == "$1,200,000"
    )


@pytest.mark.parametrize("text", ["unknown", "The CEO is not mentioned in the given evidence."])
def test_unknown_reply_gives_not_found(deal_room, text):
    result = deal_room.view().ask("Who is the CEO of Tidewell?", model=build_small_model(text))
    assert (result.status, result.citations) == ("not_found", [])


def test_model_is_not_called_without_relevant_passage(deal_room):
    result = deal_room.view().ask("Who won the football World Cup?", model=build_small_model("Brazil"))
    assert (result.status, result.usage.calls) == ("not_found", 0)


def test_retriever_follows_reference_that_search_misses(view_of):
    files = {f"memo-{n}.md": f"# Memo {n}\n\nThe tenant asked about the rent for bay {n}." for n in range(12)}
    files["lease.md"] = "# Lease\n\nThe rent that the tenant pays is set out in [the annex](annex.md)."
    files["annex.md"] = "# Annex\n\nThe sum is $7,450 each month."
    result = view_of(files).ask("What rent does the tenant pay?", model=build_small_model("$7,450"))
    assert (result.status, result.citations[0].path) == ("answered", "/docs/annex.md")


def test_real_model_reply_matches_schema(deal_room):
    view = Corpus(deal_room.store.uri, llm_model=TINY_CHAT_MODEL).view()
    result = view.ask("How much is deposited in escrow?")
    assert result.status in ("answered", "unsupported") and "{" not in result.answer
    assert result.citations and all(c.quote in view.read(c.path).markdown for c in result.citations)
    assert "small model" in result.render()


def test_single_file_is_shown_without_search_hits(view_of):
    view = view_of({"deed.txt": "This deed was made on 22 April 2025 by both parties."})
    assert view.ask("Signing date?", "/docs/deed.txt", model=build_small_model("22 April 2025")).citations[0].page == 1
    view.ask("Signing date?", "/docs/deed.txt", model=(large_model := ScriptedModel({"not_found": "No."})))
    assert "[d1] /docs/deed.txt" in large_model.calls[0][0][-1]["content"]


def test_long_document_passage_is_ranked_without_title_terms(view_of):
    filler = "\n\n".join(f"Crate {n} is to be stacked and labelled as the warehouse directs." for n in range(200))
    law = "This contract is governed by the laws of Ohio."
    view = view_of({"supply.md": f"# Supply Contract\n\nMade by Acme Tools and Birch Mills.\n\n{filler}\n\n{law}"})
    result = view.ask(
        "See the Supply Contract of Acme Tools and Birch Mills. Which laws govern it?", model=build_small_model("Ohio")
    )
    assert (result.status, result.citations[0].quote) == ("answered", law)


def test_strip_markdown_preserves_literal_marks():
    text = "# of shares: [***] ([**]) or [**], 5*3*2, 2**8 or 3**2, C# and invoice #12"
    assert strip_markdown(f"# Fees\n\n## Due\n\n**Total:** $5\n{text}") == f"Fees Due Total: $5 {text}"
