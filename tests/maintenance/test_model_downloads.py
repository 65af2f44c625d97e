"""`corpuscle models`. The local Hugging Face cache replaces the hub."""

import json
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from corpuscle import Corpus, CorpuscleError
from corpuscle.models.chat.factory import DEFAULT_LOCAL_MODEL
from corpuscle.models.encoders.model_cache import DEFAULT_EMBEDDER
from corpuscle.parsing.formats.pdf import docling_layout
from corpuscle.schemas.settings.search import DEFAULT_RERANKER
from tests.support.files import write_tree
from tests.support.inline import run_ingest
from tests.support.models import PREFIXED_EMBEDDER
from tests.support.processes import run_cli

WEIGHTS = {"config.json": "{}", "model.safetensors": "weights"}


def get_model_states(report):
    return {model.name: model.state for model in report.items if model.role != "ocr"}


@pytest.fixture
def publish_model(tmp_path, monkeypatch):
    """A function that adds a fake model to a cache that otherwise has only fakes of the default models."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def publish_model(name, files=WEIGHTS, commit="a" * 40, ref="main"):
        snapshot_files = {f"snapshots/{commit}/{path}": content for path, content in files.items()}
        write_tree(tmp_path / "hub" / f"models--{name.replace('/', '--')}", {**snapshot_files, f"refs/{ref}": commit})

    for name in (DEFAULT_EMBEDDER, DEFAULT_RERANKER, DEFAULT_LOCAL_MODEL):
        publish_model(name)
    return publish_model


def test_offline_bundle_is_sufficient_on_a_machine_without_a_cache(deal_room, tmp_path):
    report = deal_room.models(tmp_path / "fetched", chat=False)
    assert get_model_states(report) == {DEFAULT_EMBEDDER: "fetched", DEFAULT_RERANKER: "fetched"}
    assert not any(path.is_symlink() for path in (tmp_path / "fetched").rglob("*"))
    bundle_directory = shutil.move(tmp_path / "fetched", tmp_path / "carried")
    empty_cache_environment = {
        "HF_HOME": str(tmp_path / "empty"),
        "CORPUSCLE_CORPUS": deal_room.store.uri,
        **report.environment,
    }
    process = run_cli(
        "models",
        "--check",
        "--no-chat",
        "--json",
        env={**empty_cache_environment, "HF_HUB_CACHE": str(bundle_directory)},
    )
    assert process.returncode == 0, process.stderr
    assert all(
        Path(model["folder"]).is_relative_to(bundle_directory) for model in json.loads(process.stdout)["items"][:2]
    )
    process = run_cli("models", "--check", "--no-chat", env=empty_cache_environment)
    assert (process.returncode, process.stderr.count("\n")) == (1, 1) and DEFAULT_EMBEDDER in process.stderr


@pytest.mark.parametrize(
    ("name", "damage_file", "expected_message"),
    [
        ("model.safetensors", lambda path: path.write_text("weighTs"), "model.safetensors is damaged"),
        ("config.json", os.remove, "config.json is missing"),
        ("SHA256SUMS", os.remove, "SHA256SUMS is missing"),
        ("main", os.remove, "not in"),
    ],
)
def test_check_detects_damage_and_download_repairs_it(
    publish_model, corpus, tmp_path, name, damage_file, expected_message
):
    output_directory = tmp_path / "models"
    assert corpus.models(output_directory).ok
    damage_file(next(output_directory.glob(f"*SmolLM2*/**/{name}")))
    (missing,) = [model for model in corpus.models(output_directory, check=True).items if model.state == "missing"]
    assert missing.role == "chat" and expected_message in missing.note
    assert list(get_model_states(corpus.models(output_directory)).values()) == ["present", "present", "fetched"]
    assert corpus.models(output_directory, check=True).ok


def test_settings_determine_the_required_models(publish_model, tmp_path):
    def list_required_models(**settings):
        return list(get_model_states(Corpus(tmp_path / "none", **settings).models(check=True)))

    assert list_required_models() == [DEFAULT_EMBEDDER, DEFAULT_RERANKER, DEFAULT_LOCAL_MODEL]
    assert list_required_models(llm_url="http://127.0.0.1:1", llm_model="a/served", embedder="a/b") == [
        "a/b",
        DEFAULT_RERANKER,
    ]
    assert list_required_models(vllm="a/hosted", reranker=str(tmp_path))[1:] == [str(tmp_path), "a/hosted"]
    assert not (tmp_path / "none").exists()


def test_stored_embedder_revision_is_required_during_an_embedder_change(deal_room, publish_model, tmp_path):
    corpus = Corpus(deal_room.store.uri, embedder=PREFIXED_EMBEDDER)
    publish_model(PREFIXED_EMBEDDER)
    model_states = get_model_states(corpus.models(tmp_path / "models"))
    assert (model_states[DEFAULT_EMBEDDER], model_states[PREFIXED_EMBEDDER]) == ("missing", "fetched")
    publish_model(DEFAULT_EMBEDDER, commit=corpus.view().snapshot.embedder.revision, ref="old")
    assert corpus.models(tmp_path / "models").ok


def test_persisted_parser_settings_determine_the_required_models(corpus, tmp_path):
    for weights in (docling_layout.LAYOUT_MODEL_DIRECTORY, docling_layout.TABLE_MODEL_DIRECTORY):
        write_tree(tmp_path / "docling" / weights, WEIGHTS)
    docling_corpus = Corpus(corpus.store.uri, pdf_mode="auto", docling_models=tmp_path / "docling")
    run_ingest(docling_corpus, write_tree(tmp_path / "docs", {"a.txt": "words"}), vectors=False)
    assert "layout" in [model.role for model in corpus.models(check=True).items]
    assert "layout" not in [model.role for model in Corpus(corpus.store.uri, pdf_mode="fast").models(check=True).items]


def test_docling_weights_are_downloaded_to_the_parser_directory(publish_model, tmp_path):
    publish_model("docling-project/docling-layout-heron")
    tables = {"model_artifacts/tableformer/accurate/tableformer_accurate.safetensors": "weights"}
    publish_model("docling-project/docling-models", tables, ref="v2.3.0")
    bundle_directory = (
        Corpus(tmp_path, pdf_mode="auto").models(tmp_path / "models").environment["CORPUSCLE_DOCLING_MODELS"]
    )
    assert docling_layout.require_weights_directory(Corpus(tmp_path, docling_models=bundle_directory).settings) == Path(
        bundle_directory
    )
    local_corpus = Corpus(tmp_path, pdf_mode="auto", docling_models=tmp_path / "here")
    assert not local_corpus.models(check=True).ok and local_corpus.models().ok
    assert docling_layout.require_weights_directory(local_corpus.settings) == tmp_path / "here"


def test_unavailable_models_are_reported_and_the_others_are_downloaded(publish_model, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    corpus = Corpus(tmp_path, embedder="./no/such/folder", reranker="a/unknown", ocr="tesseract")
    embedder, reranker, chat, ocr = corpus.models(tmp_path / "models").items
    assert "neither a folder" in embedder.note and "cannot get" in reranker.note and "not on PATH" in ocr.note
    assert chat.state == "fetched"
    for invalid_directory in ("s3://firm/models", write_tree(tmp_path, {"file": ""}) / "file"):
        with pytest.raises(CorpuscleError, match=r"local directory|choose another directory"):
            Corpus(tmp_path).models(invalid_directory)
