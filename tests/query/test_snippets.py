from corpuscle.index.bm25 import stem_text
from corpuscle.query.search.snippets import build_snippet

WORDS = (
    "Dying skies lying happily hoping hopping abilities responsibility sensibly relational agreed news early only "
    "generously conditional vacancies frequency organizer ties eye 10-K TENANTS controlling analogies usefulness"
)


def test_every_word_is_highlighted_when_its_stem_is_queried():
    for word in WORDS.replace("-", " ").split():
        text, highlights = build_snippet(f"So: {word}.", dict.fromkeys(stem_text(word), 1.0))
        assert [text[start:end] for start, end in highlights] == [word]
