"""Checks of the GPU, the OCR engine and the chat model."""

import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel

from corpuscle.models import hub
from corpuscle.models.chat import factory, protocol
from corpuscle.schemas.errors import CorpuscleError, UnavailableError, summarize_error
from corpuscle.schemas.settings import Settings

MODEL_SERVER_TIMEOUT_SECONDS = 20
_SNAPSHOT_TIMEOUT_SECONDS = 10
_OCR_SAMPLE_DIGITS = "40172"
_STATUS_PROMPT = 'Reply with exactly this JSON object: {"status": "ready"}'
_STATUS_REPLY_TOKENS = 64


def _list_driver_gpus() -> list[str]:
    """List the GPUs that the driver exposes. A container may have the device files without nvidia-smi."""
    if program := shutil.which("nvidia-smi"):
        output = subprocess.run([program, "-L"], capture_output=True, text=True, timeout=20).stdout
        if names := [line.partition(" (UUID")[0] for line in output.splitlines() if line.startswith("GPU ")]:
            return names
    return sorted(map(str, Path("/dev").glob("nvidia[0-9]*")))


def check_gpu(settings: Settings) -> str:
    """Check that torch can compute on the GPUs that the driver exposes."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU; models run on the CPU"
    if not (gpus := _list_driver_gpus()):
        return "this machine has no NVIDIA GPU; models run on the CPU"
    import torch

    try:
        torch.cuda.init()
        for index in range(torch.cuda.device_count()):
            matrix = torch.ones(8, 8, device=f"cuda:{index}")
            (matrix @ matrix).sum().item()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA raises AssertionError
        raise UnavailableError(
            f"the driver shows {gpus[0]}, but torch {torch.__version__} cannot use it ({summarize_error(error)}); "
            "install a torch build that the driver supports, and add the driver's libraries to LD_LIBRARY_PATH"
        ) from error
    return f"torch computes on {', '.join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))}"


def check_ocr(settings: Settings) -> str:
    """Check that each OCR engine that the settings or a source selects can read a rendered line."""
    from PIL import Image, ImageDraw

    from corpuscle.parsing.ocr import tesseract_engine

    image = Image.new("L", (640, 160), "white")
    ImageDraw.Draw(image).text((40, 50), f"Invoice {_OCR_SAMPLE_DIGITS}", fill="black", font_size=48)
    engines = _list_ocr_engines(settings)
    for engine, languages in engines:
        if engine == "tesseract":
            tesseract_engine.check_languages(languages)
            page = tesseract_engine.read_page(image, languages)
        else:
            from corpuscle.parsing.ocr import rapidocr_engine

            page = rapidocr_engine.get_engine(False).read_page(image)
        if _OCR_SAMPLE_DIGITS not in page.markdown:
            raise UnavailableError(f"{engine} misread a test image as {page.markdown!r}; reinstall it, or change ocr")
    names = " and ".join(dict.fromkeys(engine for engine, _ in engines))
    return f"{names} read a test image" if engines else "ocr is off, so scanned pages get no text"


def _list_ocr_engines(settings: Settings) -> list[tuple[str, str | None]]:
    from corpuscle.maintenance.model_downloads import list_ocr_engines
    from corpuscle.storage import snapshots
    from corpuscle.storage.locations import open_corpus_store

    # The corpus check reports an unreadable or unresponsive store; it must not fail this one too.
    pool = ThreadPoolExecutor(1)
    future = pool.submit(snapshots.find_latest_snapshot, open_corpus_store(settings))
    pool.shutdown(wait=False)
    try:
        snapshot = future.result(_SNAPSHOT_TIMEOUT_SECONDS)
    except CorpuscleError, TimeoutError:
        snapshot = None
    return list_ocr_engines(settings, snapshot)


class _StatusReply(BaseModel):
    status: str


def check_model(settings: Settings) -> str:
    """Check that the chat model returns a reply that matches a JSON schema."""
    from corpuscle.agent.conversation import parse_reply
    from corpuscle.agent.json_schemas import build_object_schema, build_string_schema

    if "llm_timeout_seconds" not in settings.model_fields_set:
        settings = settings.model_copy(update={"llm_timeout_seconds": MODEL_SERVER_TIMEOUT_SECONDS})
    if not (is_served := factory.is_served(settings)):
        name = settings.llm_model or factory.DEFAULT_LOCAL_MODEL
        if not Path(name).expanduser().is_dir() and not hub.find_cached_model(name):
            raise UnavailableError(f"{name} is not downloaded; run `corpuscle models`, or set --llm-url")
    model = factory.open_chat_model(settings)
    start = time.monotonic()
    messages = [protocol.Message(role="user", content=_STATUS_PROMPT)]
    # A free string, because a grammar would fill in a constant without running the model.
    reply = model.complete(messages, build_object_schema({"status": build_string_schema(20)}), _STATUS_REPLY_TOKENS)
    if parse_reply(reply.text, _StatusReply) is None:
        raise UnavailableError(
            f"{model.name} replied {reply.text[:100]!r}, which does not match the JSON schema; "
            "enable structured output on its server, or choose another model"
        )
    return (
        f"{model.name} ({'on a server' if is_served else 'in process'}, {model.window_tokens:,}-token window) "
        f"returned valid JSON in {time.monotonic() - start:.1f} s"
    )
