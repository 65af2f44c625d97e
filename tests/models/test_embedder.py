import subprocess
import sys

import pytest

from corpuscle.models import hub
from corpuscle.models.encoders.embedder import Embedder, select_gpu_backend
from corpuscle.models.encoders.model_cache import DEFAULT_EMBEDDER, load_model, resolve_embedder_config
from corpuscle.schemas.errors import UnavailableError
from corpuscle.schemas.settings import Settings
from tests.support.models import PREFIXED_EMBEDDER

TEXTS = [
    "x",
    "Net income rose 4% to $5,349 million.",
    "Übermorgen 東京",
    "Ships wait outside the harbour. " * 35,
    "| a | 1 |",
]


def open_embedder(name):
    settings = Settings(embedder=str(name))
    return Embedder(resolve_embedder_config(settings, None), settings.cache_directory)


def encode_with_sentence_transformers(config, texts):
    return load_model(config.model, config.revision).encode(texts, normalize_embeddings=True)


@pytest.mark.parametrize(
    ("name", "query", "document"), [(DEFAULT_EMBEDDER, "", ""), (PREFIXED_EMBEDDER, "query: ", "passage: ")]
)
def test_cpu_backend_matches_sentence_transformers(name, query, document):
    embedder = open_embedder(name)
    assert embedder.backend.startswith("openvino")
    *documents, query_vector = encode_with_sentence_transformers(
        embedder.config, [*(document + text for text in TEXTS), query + "income"]
    )
    assert (embedder.embed_documents(TEXTS) * documents).sum(axis=1).min() >= 0.999
    assert embedder.embed_query("income") @ query_vector >= 0.999


def test_local_model_keeps_its_pooling_and_prompts(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    transformer = SentenceTransformer(str(hub.locate_model(DEFAULT_EMBEDDER)))[0]
    model = SentenceTransformer(
        modules=[transformer, Pooling(384, "cls")], prompts={"query": "ask: ", "document": "text: "}
    )
    model.save(str(tmp_path / "model"), create_model_card=False)
    settings = Settings(embedder=str(tmp_path / "model"), cache_dir=tmp_path)
    embedder = Embedder(resolve_embedder_config(settings, None), settings.cache_directory)
    assert (embedder.embed_documents(TEXTS) * model.encode_document(TEXTS, normalize_embeddings=True)).sum(
        axis=1
    ).min() >= 0.999
    assert embedder.embed_query("income") @ model.encode_query("income", normalize_embeddings=True) >= 0.999


def load_gpu_backend(settings):
    import torch

    config = resolve_embedder_config(settings, None)
    return config, *select_gpu_backend(config, settings.cache_directory, "cuda" if torch.cuda.is_available() else "cpu")


def test_gpu_backend_matches_sentence_transformers_on_available_device():
    config, backend, encode = load_gpu_backend(Settings())
    assert backend == "direct f16"
    assert (encode(TEXTS, "document") * encode_with_sentence_transformers(config, TEXTS)).sum(axis=1).min() >= 0.999


@pytest.mark.parametrize("kind", ["prompt left out of the pooling", "static"])
def test_unsupported_model_falls_back_to_sentence_transformers(kind, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, StaticEmbedding

    transformer = SentenceTransformer(str(hub.locate_model(DEFAULT_EMBEDDER)))[0]
    static = [StaticEmbedding(transformer.tokenizer, embedding_dim=8)]
    pooled = [transformer, Pooling(384, include_prompt=False)]
    model = SentenceTransformer(modules=static if kind == "static" else pooled, prompts={"document": "text: "})
    model.save(str(tmp_path / "model"), create_model_card=False)
    _, backend, encode = load_gpu_backend(Settings(embedder=str(tmp_path / "model"), cache_dir=tmp_path))
    expected = model.encode_document(TEXTS, normalize_embeddings=True)
    assert backend == "torch f16"
    assert (encode(TEXTS, "document") * expected).sum(axis=1).min() >= 0.999


def test_cached_model_runs_without_torch_or_ray(deal_room):
    code = (
        f"import sys, corpuscle; corpuscle.Corpus({deal_room.store.uri!r}).view().search('price', mode='semantic');"
        "print([name for name in ('torch', 'ray', 'prefect') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_concurrent_threads_share_one_embedder_and_one_reranker():
    code = """
from concurrent.futures import ThreadPoolExecutor
from corpuscle.models.encoders.embedder import get_shared_embedder
from corpuscle.models.encoders.model_cache import resolve_embedder_config
from corpuscle.models.encoders.reranker import get_shared_reranker
from corpuscle.schemas.settings import Settings

settings = Settings()
config = resolve_embedder_config(settings, None)

def use_model(number):
    if number % 2:
        model = get_shared_embedder(config, settings.cache_directory)
        model.embed_query("rent")
    else:
        model = get_shared_reranker(settings.reranker, settings.cache_directory)
        model.score_texts("rent", ["Rent is due."])
    return model

print(len(set(ThreadPoolExecutor(8).map(use_model, range(8)))))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300).stdout == "2\n"


def test_missing_model_error_names_model():
    with pytest.raises(UnavailableError, match="the model no/such/model is neither"):
        open_embedder("no/such/model")
