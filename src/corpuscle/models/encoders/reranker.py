"""Cross-encoder scoring of passages against a query. It runs on the CPU and needs torch only for the export."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from corpuscle.models import hub
from corpuscle.models.encoders import openvino_runtime
from corpuscle.models.encoders.batching import run_batches
from corpuscle.models.encoders.model_cache import cache_per_process, prepare_artifacts
from corpuscle.schemas.errors import UnavailableError, summarize_error

_WINDOW_TOKENS = 320  # fits a chunk and a query; inference time is superlinear in length

_logger = logging.getLogger(__name__)


def _export_reranker(name: str, directory: Path) -> None:
    model_directory = hub.locate_model(name)
    _logger.info("Exporting reranker %s to OpenVINO", name)
    hub.suppress_library_logs()
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    class Scorer(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForSequenceClassification.from_pretrained(model_directory, dtype=torch.float32)

        def forward(self, features: dict[str, torch.Tensor]) -> Any:
            return {"score": self.model(**features).logits[:, -1]}

    try:
        tokenizer = AutoTokenizer.from_pretrained(model_directory)
        example = tokenizer(
            ["rent", "who repairs the roof"], ["Rent.", "The Tenant."], padding=True, return_tensors="pt"
        )
        openvino_runtime.export_model(Scorer(), "score", dict(example), directory)
    except Exception as error:  # the exception type depends on the architecture
        raise UnavailableError(f"{name} does not load as a cross-encoder: {summarize_error(error)}") from error
    tokenizer.backend_tokenizer.save(str(directory / "tokenizer.json"))


def prepare_reranker(name: str, cache_directory: Path) -> Path:
    """Return the directory of the exported model, downloading and exporting it on first use."""
    local_directory = Path(name).expanduser()
    revision = hub.compute_revision(name, local_directory) if local_directory.is_dir() else "any"
    return prepare_artifacts(cache_directory, name, revision, "reranker", functools.partial(_export_reranker, name))


class Reranker:
    """A cross-encoder that runs on OpenVINO."""

    def __init__(self, name: str, cache_directory: Path) -> None:
        directory = prepare_reranker(name, cache_directory)
        self._tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_WINDOW_TOKENS)
        self._forward = openvino_runtime.compile_model(directory, openvino_runtime.list_precisions()[0], 0)

    def score_texts(self, query: str, texts: Sequence[str]) -> NDArray[np.float32]:
        """Return one logit per text. A higher logit means higher relevance to `query`."""
        if not texts:
            return np.zeros(0, np.float32)
        pairs = self._tokenizer.encode_batch_fast([(query, text) for text in texts])
        token_ids = [pair.ids for pair in pairs]
        type_ids = [pair.type_ids for pair in pairs]
        return run_batches(self._forward, openvino_runtime.BATCH_TOKENS, token_ids, type_ids)


@cache_per_process
def get_shared_reranker(name: str, cache_directory: Path) -> Reranker:
    """Return the process-wide reranker, loading it on first use."""
    return Reranker(name, cache_directory)
