"""Text embedding, on the fastest backend whose vectors match those of sentence-transformers."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from corpuscle.models.encoders.batching import ForwardFunction, Matrix, ModelInputs, run_batches
from corpuscle.models.encoders.model_cache import cache_per_process, load_model, prepare_artifacts
from corpuscle.models.encoders.tokenization import get_shared_tokenizer
from corpuscle.schemas.errors import summarize_error
from corpuscle.schemas.snapshot import EmbedderConfig

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

EncodeFunction = Callable[[Sequence[str], str], Matrix]  # (texts, task); task is "query" or "document"

# A faster backend is used only if it reaches this cosine on `_PROBE_TEXTS`: a margin above the documented 0.999.
_MIN_PROBE_COSINE = 0.9997
_PROBE_TEXTS = (
    "Rent",
    "The Tenant shall repair the roof at its own cost within thirty days of written notice.",
    "| Net sales | 32,765 | 31,657 |\n| Cost of sales | (16,682) | (16,055) |\n" * 4,
    "Die Größe des Grundstücks, 東京の本社, et la durée du bail.",
    "A long passage runs to the end of the window, where rounding errors have had most room to add up. " * 30,
)
_GPU_BATCH_SIZE = 256
_GPU_BATCH_TOKENS = 65_536

_logger = logging.getLogger(__name__)


class Embedder:
    """Embeds texts as unit vectors. It falls back to the CPU if `gpu` is set but the GPU cannot be used."""

    def __init__(self, config: EmbedderConfig, cache_directory: Path, *, gpu: bool = False, threads: int = 0) -> None:
        self.config = config
        self.gpu_error: str | None = None  # why the CPU is used although `gpu` is set
        if gpu:
            try:
                self.backend, self._encode = select_gpu_backend(config, cache_directory)
                return
            except Exception as error:  # no driver, or no free memory; a model error is raised again on the CPU
                self.gpu_error = summarize_error(error)
                _logger.info("Cannot embed on the GPU, falling back to the CPU: %s", self.gpu_error)
        self.backend, self._encode = _select_cpu_backend(config, cache_directory, threads)

    def embed_documents(self, texts: Sequence[str]) -> Matrix:
        """Return one unit vector per text, using the document prefix."""
        return self._encode(texts, "document")

    def embed_query(self, text: str) -> Matrix:
        """Return the unit vector of `text`, using the query prefix."""
        vector: Matrix = self._encode([text], "query")[0]
        return vector


@cache_per_process
def get_shared_embedder(config: EmbedderConfig, cache_directory: Path, gpu: bool = False, threads: int = 0) -> Embedder:
    """Return the process-wide embedder, loading it on first use."""
    embedder = Embedder(config, cache_directory, gpu=gpu, threads=threads)
    _logger.info("Loaded embedder %s with backend %s", config.model, embedder.backend)
    return embedder


def _get_prefix(config: EmbedderConfig, task: str) -> str:
    return config.query_prefix if task == "query" else config.document_prefix


def _normalize_vectors(vectors: Matrix) -> Matrix:
    vectors = vectors.astype(np.float32)
    vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors


def _encode_probes(encode: EncodeFunction) -> Matrix:
    return np.concatenate([encode(_PROBE_TEXTS, "document"), encode(_PROBE_TEXTS[:2], "query")])


def _is_close_to_reference(encode: EncodeFunction, reference: Matrix) -> bool:
    return bool((_encode_probes(encode) * reference).sum(axis=1).min() >= _MIN_PROBE_COSINE)  # false for NaN too


def _create_torch_encoder(model: SentenceTransformer, config: EmbedderConfig, batch_size: int = 32) -> EncodeFunction:
    def encode(texts: Sequence[str], task: str) -> Matrix:
        vectors = model.encode(
            list(texts), prompt=_get_prefix(config, task), task=task, batch_size=batch_size, convert_to_tensor=True
        )
        return _normalize_vectors(vectors.float().cpu().numpy())

    return encode


def _create_direct_encoder(
    config: EmbedderConfig, cache_directory: Path, forward: ForwardFunction, batch_tokens: int
) -> EncodeFunction:
    """Create an encoder on `CachingTokenizer` and `run_batches`, which use less CPU than sentence-transformers."""
    tokenizer = get_shared_tokenizer(cache_directory, config)
    return lambda texts, task: _normalize_vectors(
        run_batches(forward, batch_tokens, tokenizer.encode_texts(texts, _get_prefix(config, task)))
    )


def select_gpu_backend(
    config: EmbedderConfig, cache_directory: Path, device: str = "cuda"
) -> tuple[str, EncodeFunction]:
    """Return the name and encoder of the fastest GPU backend that matches the float32 reference."""
    import torch

    model = load_model(config.model, config.revision, device).float()
    reference = _encode_probes(_create_torch_encoder(model, config))
    model.half()

    @torch.inference_mode()
    def forward(inputs: ModelInputs) -> Matrix:
        features = {name: torch.from_numpy(array).to(device) for name, array in inputs.items()}
        vectors: Matrix = model(features)["sentence_embedding"].float().cpu().numpy()
        return vectors

    try:
        if _is_close_to_reference(
            direct_encoder := _create_direct_encoder(config, cache_directory, forward, _GPU_BATCH_TOKENS), reference
        ):
            return "direct f16", direct_encoder
    except Exception as error:  # the exception type depends on the architecture
        _logger.warning("%s needs inputs other than token ids, using a slower backend: %s", config.model, error)
    if _is_close_to_reference(
        half_precision_encoder := _create_torch_encoder(model, config, _GPU_BATCH_SIZE), reference
    ):
        return "torch f16", half_precision_encoder
    return "torch f32", _create_torch_encoder(
        load_model(config.model, config.revision, device).float(), config, _GPU_BATCH_SIZE
    )


def _select_cpu_backend(config: EmbedderConfig, cache_directory: Path, threads: int) -> tuple[str, EncodeFunction]:
    """Return the name and encoder of the fastest CPU backend that matches the float32 reference."""
    from corpuscle.models.encoders import openvino_runtime

    def create_openvino_encoder(directory: Path, precision: str, threads: int) -> EncodeFunction:
        return _create_direct_encoder(
            config,
            cache_directory,
            openvino_runtime.compile_model(directory, precision, threads),
            openvino_runtime.BATCH_TOKENS,
        )

    def export_and_validate(directory: Path) -> None:
        model = load_model(config.model, config.revision).float()
        reference = _encode_probes(_create_torch_encoder(model, config))
        try:
            openvino_runtime.export_model(
                model, "sentence_embedding", dict(model.preprocess(list(_PROBE_TEXTS[:2]))), directory
            )
            valid_precisions = [
                precision
                for precision in openvino_runtime.list_precisions()
                if _is_close_to_reference(create_openvino_encoder(directory, precision, 0), reference)
            ]
        except Exception as error:  # the exception type depends on the architecture
            _logger.warning("Cannot export %s to OpenVINO, using torch: %s", config.model, error)
            valid_precisions = []
        (directory / "precisions.json").write_text(json.dumps(valid_precisions))

    directory = prepare_artifacts(
        cache_directory, config.model, config.revision, f"openvino-{config.id}", export_and_validate
    )
    for precision in openvino_runtime.list_precisions():
        if precision in json.loads((directory / "precisions.json").read_text()):
            return f"openvino {precision}", create_openvino_encoder(directory, precision, threads)
    return "torch f32", _create_torch_encoder(load_model(config.model, config.revision).float(), config)
