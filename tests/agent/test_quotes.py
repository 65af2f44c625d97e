import pytest

from corpuscle.agent.verification.quotes import find_quote, find_unsupported_numbers
from corpuscle.query.segments.document import StoredDocument

DOCUMENT = StoredDocument("/a", "ok", None, "id", "The **Buyer’s** price is\n$45,000,000 in cash.\n\n| Rent | 1,200 |")


@pytest.mark.parametrize(
    ("quote", "stored"),
    [
        ("the buyer's price is $45,000,000", "The **Buyer’s** price is\n$45,000,000"),
        ("Rent 1,200", "Rent | 1,200"),
        ("5,000,000 in cash.", "$45,000,000 in cash."),
        ("price is $45,000", "price is\n$45,000,000"),
        ("price is $46,000,000", None),
        (" . ", None),
    ],
)
def test_find_quote_returns_stored_span_or_none(quote, stored):
    span = find_quote(DOCUMENT, quote)
    assert (span and DOCUMENT.markdown[slice(*span)]) == stored


@pytest.mark.parametrize(
    ("answer", "expected"),
    [("$45 million", []), ("45000000.00", []), ("$5,000,000", ["$5,000,000"]), ("$45 billion", ["$45 billion"])],
)
def test_numbers_are_compared_by_value(answer, expected):
    assert find_unsupported_numbers(answer, ["The price is $45,000,000."]) == expected


@pytest.mark.parametrize(
    ("answer", "quote", "is_supported"),
    [
        ("$45 billion", "$45 million", False),
        ("$45", "$45 million", False),
        ("$84 million", "claims $84,000", False),
        ("3 years", "For three years", True),
        ("four years", "For three years", False),
        ("twenty-four months", "24 months", True),
        ("One of the two parties.\n1. The Buyer [2]", "The Buyer", True),
    ],
)
def test_scales_and_spelled_numbers_are_checked_but_list_markers_are_not(answer, quote, is_supported):
    assert (not find_unsupported_numbers(answer, [quote])) == is_supported
