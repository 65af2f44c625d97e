import random

from hypothesis import given
from hypothesis import strategies as st

from corpuscle.parsing.chunking import split_into_chunks
from corpuscle.parsing.document import ParsedFile

PARTS = st.sampled_from(["word ", "End. ", "\n", "\n\n", "# Title\n", "| 1 | 2 |\n", "語", "x" * 900, " " * 50, "é"])


def build_length_check(max_chars):
    return lambda texts: [len(text) <= max_chars for text in texts]


@given(st.lists(st.lists(PARTS, max_size=120).map("".join), max_size=4), st.integers(20, 2000))
def test_chunks_fit_window_stay_within_page_and_cover_all_text(pages, window):
    markdown, starts = ParsedFile("text", pages).join_pages()
    chunks = split_into_chunks(markdown, starts, build_length_check(window))
    assert all(0 < chunk.length <= window for chunk in chunks)
    for number, page in enumerate(pages, 1):
        texts = [markdown[chunk.start : chunk.start + chunk.length] for chunk in chunks if chunk.page == number]
        assert "".join("".join(texts).split()) == "".join(page.split())


def test_insertion_changes_only_nearby_chunks():
    rng = random.Random(1)
    paragraphs = [" ".join(f"w{rng.randrange(1000, 9999)}" for _ in range(20)) for _ in range(400)]
    before, after = (
        {chunk.text_hash for chunk in split_into_chunks("\n\n".join(text), [0], build_length_check(5000))}
        for text in (paragraphs, [*paragraphs[:3], "A new paragraph of some length. " * 4, *paragraphs[3:]])
    )
    assert len(before) > 50
    assert len(after - before) <= 3


def test_chunk_has_preceding_heading():
    markdown = "# Rent\n\n" + "Pay monthly. " * 100 + "\n\n## Repairs\n\n" + "Fix the roof. " * 100
    chunks = split_into_chunks(markdown, [0], build_length_check(5000))
    assert (chunks[0].heading, chunks[-1].heading) == ("Rent", "Repairs")
