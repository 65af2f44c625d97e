import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpuscle.models.encoders import tokenization
from corpuscle.models.encoders.model_cache import load_tokenizer, resolve_embedder_config
from corpuscle.models.encoders.tokenization import CachingTokenizer
from corpuscle.schemas.settings import Settings

PIECES = [
    "rent ",
    "unaffordable",
    " ",
    "\n",
    "\t",
    "\u00a0",
    "|",
    "3,141.59",
    "東京",
    "e\u0301",
    "\u0301",
    "ΟΔΟΣ",
    "\x1c",
    "[SEP]",
    "x" * 60,
]


@pytest.mark.parametrize("by_word", [True, False])
def test_ids_and_lengths_match_reference_tokenizer(by_word, monkeypatch):
    settings = Settings(document_prefix="text: ")
    config = resolve_embedder_config(settings, None).model_copy(update={"window_tokens": 14})
    reference = load_tokenizer(settings.cache_directory, config)
    truncating_reference = load_tokenizer(settings.cache_directory, config)
    truncating_reference.enable_truncation(14)
    assert tokenization._is_whitespace_separable(reference)
    monkeypatch.setattr(tokenization, "_is_whitespace_separable", lambda _: by_word)
    monkeypatch.setattr(tokenization, "_MAX_CACHED_WORDS", 20)
    tokenizer = CachingTokenizer(settings.cache_directory, config)

    @given(st.lists(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=14).map("".join)))
    def check_texts(texts):
        assert tokenizer.check_window_fit(texts) == [len(reference.encode(f"text: {text}")) <= 14 for text in texts]
        assert [ids.tolist() for ids in tokenizer.encode_texts(texts, "")] == [
            truncating_reference.encode(text).ids for text in texts
        ]

    check_texts()


def test_tokenizer_with_multiword_token_is_not_whitespace_separable():
    settings = Settings()
    tokenizer = load_tokenizer(settings.cache_directory, resolve_embedder_config(settings, None))
    tokenizer.add_tokens(["force majeure"])
    assert not tokenization._is_whitespace_separable(tokenizer)
