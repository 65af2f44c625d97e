import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corpuscle import Corpus
from corpuscle.discovery.terms.parser import parse_term
from corpuscle.schemas.errors import BadRequestError
from tests.support.files import make_pdf, write_tree
from tests.support.inline import run_ingest
from tests.support.matters import make_mail, make_mbox, make_workbook, make_zip

STEMS = {"apply": "apply", "applied": "apply", "applies": "apply", "dying": "die", "die": "die"}
COMMON_WORDS = ["the", "of", "and", "price", "prices", "pricing", "cap", "café", "a1", "a22", "2001", *STEMS]
STEMS |= {"price": "price", "prices": "price", "pricing": "price"}
RARE_WORDS = [f"z{number:03}x" for number in range(300)]  # enough terms for z* to exceed the index's alternation limit
SEPARATORS = [" ", " ", "\n", ", ", "-", "\n\n", " (", "_", "'", "\u00a0"]


@pytest.fixture(scope="module")
def random_corpus(isolated, tmp_path_factory):
    """Two segments. One text has a word that is too long for the index."""
    rng = random.Random(1)
    root = tmp_path_factory.mktemp("random")
    tokens = {}
    corpus = Corpus(root / "corpus")
    for source in "ab":
        files = {}
        for number in range(60):
            words = [rng.choice(RARE_WORDS if rng.random() < 0.25 else COMMON_WORDS) for _ in range(rng.randint(1, 40))]
            if number == 7:
                words.insert(1, "q" * 70_000)
            files[f"{number}.txt"] = "".join(
                rng.choice([word, word.upper()]) + rng.choice(SEPARATORS) for word in words
            ).encode("utf-8-sig")
            tokens[f"/{source}/{number}.txt"] = words
        run_ingest(corpus, write_tree(root / source, files), vectors=False)
    return corpus.view(), tokens


# Each strategy generates a query, paired with a naive function that evaluates it on a list of tokens.
def is_word_match(word, token):
    if word.endswith("~"):
        return STEMS.get(token) == STEMS[word[:-1]]
    return bool(re.fullmatch(word.replace("?", ".").replace("*", ".*").replace("=", r"\d"), token))


def build_phrase(words):
    def find_spans(tokens):
        starts = range(len(tokens) - len(words) + 1)
        return {
            (start, start + len(words) - 1)
            for start in starts
            if all(map(is_word_match, words, tokens[start:], strict=False))
        }

    return f"“{' '.join(words)}”" if "and" in words else " ".join(words), find_spans


def build_or(left, right):
    return f"({left[0]} OR {right[0]})", lambda tokens: left[1](tokens) | right[1](tokens)


def build_proximity(left, right, distance, operator):
    def find_spans(tokens):
        matches = set()
        right_spans = right[1](tokens)
        for left_span in left[1](tokens):
            nearby_spans = [span for span in right_spans if 0 < span[0] - left_span[1] <= distance]
            nearby_spans += [
                span for span in right_spans if 0 < left_span[0] - span[1] <= distance and "pre" not in operator
            ]
            if "NOT" not in operator:
                matches |= {(min(left_span[0], span[0]), max(left_span[1], span[1])) for span in nearby_spans}
            elif not nearby_spans:
                matches.add(left_span)
        return matches

    return f"({left[0]} {operator}/{distance} {right[0]})", find_spans


def build_boolean(left, right, operator):
    def is_match(tokens):
        is_left_match = bool(left[1](tokens))
        is_right_match = bool(right[1](tokens)) != ("NOT" in operator)
        return (is_left_match or is_right_match) if "OR" in operator else (is_left_match and is_right_match)

    return f"({left[0]} {operator} {right[0]})", is_match


WORDS = st.sampled_from(
    [
        *COMMON_WORDS,
        "pric*",
        "*e",
        "z*",
        "z0==x",
        "a=",
        "a=*",
        "ca?",
        "ca??",
        "q*q",
        "apply~",
        "die~",
        "pricing~",
        "absent",
    ]
)
PHRASES = st.one_of(st.lists(WORDS, min_size=1, max_size=1), st.lists(WORDS, min_size=1, max_size=3)).map(build_phrase)
PROXIMITY_OPERATORS = st.sampled_from(["w", "W", "pre", "NOT w", "NOT pre"])
POSITIONAL_TERMS = st.recursive(
    PHRASES,
    lambda inner: (
        st.builds(build_proximity, inner, inner, st.integers(1, 9), PROXIMITY_OPERATORS)
        | st.builds(build_or, inner, inner)
    ),
    max_leaves=4,
)
PROXIMITY_TERMS = st.builds(build_proximity, POSITIONAL_TERMS, POSITIONAL_TERMS, st.integers(1, 6), PROXIMITY_OPERATORS)
BOOLEAN_OPERATORS = st.sampled_from(["AND", "OR", "NOT", "AND NOT", "OR NOT"])


@pytest.mark.filterwarnings("ignore:Generating overly large repr")
@settings(max_examples=120)
@given(
    POSITIONAL_TERMS
    | PROXIMITY_TERMS
    | st.builds(
        build_boolean,
        POSITIONAL_TERMS,
        PROXIMITY_TERMS | st.builds(build_boolean, POSITIONAL_TERMS, POSITIONAL_TERMS, BOOLEAN_OPERATORS),
        BOOLEAN_OPERATORS,
    )
)
def test_match_equals_a_naive_evaluator(random_corpus, query):
    view, tokens = random_corpus
    result = view.match(query[0], all=True)
    expected = {path for path, words in tokens.items() if query[1](words)}
    assert {item.path for item in result.items} == expected, query[0]
    assert parse_term(result.read_as) == parse_term(query[0])


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ("a AND b OR c", "mixed without parentheses"),
        ("a or b not c", "mixed without parentheses"),
        ("(a AND b) w/5 c", "each side"),
        ("subject:a w/5 c", "each side"),
        ("a w/s b", "sentences"),
        ("a /p b", "sentences"),
        ("a /5 b", "write w/N"),
        ("a NEAR/5 b", "write w/N"),
        ("a NEAR b", "write w/N"),
        ("a w/5b", "write w/N"),
        ("a w/0 b", "from 1 to"),
        ("terminat!", r"use \*"),
        ('"a b"~5', "fuzzy"),
        ("app%le", "fuzzy"),
        ("a && b", "use AND"),
        ("a -b", "use AND"),
        ("a*~", "no wildcard"),
        ('"a w/5 b"', "inside quotes"),
        ("(a OR b) c", "missing before 'c'"),
        ("from:a b", "missing before 'b'"),
        ("from:(to:a)", "inside another"),
        ("(a OR b", "never closed"),
        ("a)", "never opened"),
        ("“a b", "quote is never closed"),
        ("a AND", "expected a word"),
        ("§", "no letter or digit"),
        ("NOT " * 2000 + "a", "nests deeper"),
    ],
    ids=lambda value: value[:20],
)
def test_ambiguous_or_unsupported_syntax_is_rejected(query, reason):
    with pytest.raises(BadRequestError, match=reason):
        parse_term(query)


@pytest.fixture(scope="module")
def mailboxes(isolated, tmp_path_factory):
    root = tmp_path_factory.mktemp("mailboxes")
    price_mail = make_mail("Price cap", "See the list.", {"list.txt": "AT&T tariff"}, "Mon, 01 Apr 2024 02:00:00 +0000")
    files = {
        "sales.mbox": make_mbox(
            price_mail, make_mail("Lunch", "noon", date=None, From="Front Desk <desk@example.com>")
        ),
        "legal/loose.zip": make_zip({"one.txt": "tariff 123-45-6789", "two.txt": "签订合同书 café"}),
        "legal/book.xlsx": make_workbook(First=[["alpha"]], Second=[["omega"]]),
        "legal/pages.pdf": make_pdf("the change of", "control clause"),
        "legal/broken.pdf": b"%PDF-1.4 nothing",
    }
    corpus = Corpus(root / "corpus")
    run_ingest(corpus, write_tree(root / "docs", files), vectors=False)
    corpus.matter(timezone="america/chicago")
    return corpus.view()


PRICE_MAIL = "sales.mbox/0001.eml"
PRICE_ATTACHMENT = "sales.mbox/0001.eml/list.txt"
LUNCH_MAIL = "sales.mbox/0002.eml"


@pytest.mark.parametrize(
    ("query", "options", "paths"),
    [
        ("change of control", {}, ["legal/pages.pdf"]),
        ("alpha AND omega", {}, ["legal/book.xlsx"]),
        ("alpha NOT omega", {}, []),
        ("mbox OR zip", {}, []),
        ("===-==-====", {}, ["legal/loose.zip/one.txt"]),
        ("合同*", {}, ["legal/loose.zip/two.txt"]),
        ("cafe\u0301", {}, ["legal/loose.zip/two.txt"]),
        ("AT&T", {"family": True}, [PRICE_MAIL, PRICE_ATTACHMENT]),
        ("123", {"family": True}, ["legal/loose.zip/one.txt"]),
        ("tariff AND custodian:sales", {}, [PRICE_ATTACHMENT]),
        ('from:"front desk" AND to:*@example.org', {}, [LUNCH_MAIL]),
        ("subject:(cap w/1 pric* AND NOT lunch)", {}, [PRICE_MAIL]),
        ("type:xlsx", {}, ["legal/book.xlsx"]),
        ("date:2024-03-31", {}, [PRICE_MAIL, PRICE_ATTACHMENT]),
        ("date:[2024-04 TO 2024-05]", {}, []),
        ("date>=2024-03 AND date<2024-04", {}, [PRICE_MAIL, PRICE_ATTACHMENT]),
        ("date:none", {}, [LUNCH_MAIL]),
        ("tariff", {"until": "2024-03"}, [PRICE_ATTACHMENT]),
    ],
)
def test_match_evaluates_documents_fields_and_dates(mailboxes, query, options, paths):
    assert [item.path.removeprefix("/docs/") for item in mailboxes.match(query, **options).items] == paths


def test_match_reports_unsearchable_documents_and_suggests_fields(mailboxes):
    assert mailboxes.match("tariff").notes == ["1 document in scope had no text to search"]
    with pytest.raises(BadRequestError, match="did you mean subject"):
        mailboxes.match("subjet:cap")


def test_match_normalizes_combining_accents_and_soft_hyphens(corpus, source_updater):
    source_updater({"a.txt": "Jose\u0301 wrote", "b.html": "<p>confi&shy;dential</p>"})
    view = corpus.view()
    for word in ("Jos\xe9", "Jose\u0301", "confidential", "confi\xaddential"):
        assert view.match(word).total == view.grep(word).total == 1
