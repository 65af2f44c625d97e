"""Runs OCR with the PP-OCR models bundled in RapidOCR's wheel, so that nothing is downloaded.

RapidOCR's own pipeline detects lines at full resolution and pads every line to the widest. Calling its two models
directly is faster, and allows correcting the page's rotation before recognition.
"""

import functools
import importlib.util
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import openvino
from numpy.typing import NDArray
from PIL import Image
from rapidocr.ch_ppocr_det.utils import DBPostProcess

from corpuscle.parsing.document import PageText
from corpuscle.parsing.reading_order import TextBox, render_in_reading_order

Pixels = NDArray[Any]
OcrModel = Callable[[Pixels], Pixels]

_DETECTOR_FILE = "PP-OCRv6_det_small.onnx"
_RECOGNIZER_FILE = "PP-OCRv6_rec_small.onnx"
_DETECTOR_PIXELS = 1_000_000
_SMALL_LINE_PIXELS = 13  # if the median line height is below this, detection is repeated at twice the scale
_LINE_HEIGHT = 48
_WIDTH_STEP = 64  # few distinct shapes keep the runtime's cache of kernels small
_MAX_LINE_WIDTH = 6400
_MIN_CONFIDENCE = 0.5
_MIN_SINGLE_CHARACTER_CONFIDENCE = 0.8  # noise or a punched hole can be recognized as one character
_UPRIGHT_CONFIDENCE = 0.95
_SAMPLE_LINE_COUNT = 4


def _load_model(path: Path, gpu: bool) -> OcrModel:
    if gpu and importlib.util.find_spec("onnxruntime"):
        providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
        session = importlib.import_module("onnxruntime").InferenceSession(str(path), providers=providers)
        return lambda batch: session.run(None, {session.get_inputs()[0].name: batch})[0]
    if gpu:
        logging.getLogger(__name__).warning("OCR runs on the CPU; to use the GPU, install onnxruntime-gpu")
    options = {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False, "CPU_RUNTIME_CACHE_CAPACITY": 1000}
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda batch: request.infer([batch], share_inputs=True, share_outputs=True)[0]


def _build_input_batch(gray: Pixels) -> Pixels:
    return np.repeat(gray[None, None].astype(np.float32) / 127.5 - 1, 3, axis=1)


def _resize_pixels(pixels: Pixels, width: int, height: int) -> Pixels:
    return cv2.resize(
        pixels, (width, height), interpolation=cv2.INTER_AREA if height < len(pixels) else cv2.INTER_CUBIC
    )


def _measure_quads(quads: Pixels) -> tuple[Pixels, Pixels]:
    """Return the widths and heights of `quads`, whose corners are ordered clockwise from the top left."""
    return np.linalg.norm(quads[:, 1] - quads[:, 0], axis=1), np.linalg.norm(quads[:, 3] - quads[:, 0], axis=1)


class RapidOcrEngine:
    """A text line detector and a text recognizer."""

    def __init__(self, gpu: bool) -> None:
        models_directory = Path(importlib.import_module("rapidocr").__path__[0]) / "models"
        self._detector = _load_model(models_directory / _DETECTOR_FILE, gpu)
        self._recognizer = _load_model(models_directory / _RECOGNIZER_FILE, gpu)
        characters = (
            openvino.Core()
            .read_model(models_directory / _RECOGNIZER_FILE)
            .get_rt_info()["framework"]["character"]
            .value
        )
        self._alphabet = ["", *characters.splitlines(), " "]
        self._postprocessor = DBPostProcess(0.3, 0.5, max_candidates=5000, unclip_ratio=1.6, use_dilation=True)

    def read_page(self, image: Image.Image) -> PageText:
        """Recognize the text of a grayscale `image` in any of the four orientations."""
        pixels = np.asarray(image)
        quads = self._detect_lines(pixels)
        widths, heights = _measure_quads(quads)
        if heights[heights > 2 * widths].sum() > widths[widths > 2 * heights].sum():
            pixels = np.ascontiguousarray(np.rot90(pixels))
            quads = self._detect_lines(pixels)
        if not len(quads):
            return PageText("")
        if self._is_upside_down(pixels, quads):
            pixels = np.ascontiguousarray(pixels[::-1, ::-1])
            quads = np.roll(np.float32(pixels.shape[::-1]) - 1 - quads, 2, axis=1)  # type: ignore[arg-type]
        lines = [self._recognize_line(self._crop_line(pixels, quad)) for quad in quads]
        lengths = [len(text) for text, _ in lines]
        if not any(lengths):
            return PageText("")
        boxes = [
            TextBox(text, *quad.min(axis=0), *quad.max(axis=0))
            for (text, confidence), quad in zip(lines, _deskew_quads(quads), strict=True)
            if text and confidence >= (_MIN_CONFIDENCE if len(text) > 1 else _MIN_SINGLE_CHARACTER_CONFIDENCE)
        ]
        return PageText(
            render_in_reading_order(boxes),
            float(np.average([line_confidence for _, line_confidence in lines], weights=lengths)),
        )

    def _detect_lines(self, pixels: Pixels, max_pixels: int = _DETECTOR_PIXELS) -> Pixels:
        scale = min(2.0, (max_pixels / pixels.size) ** 0.5)
        height, width = (max(32, round(side * scale / 32) * 32) for side in pixels.shape)
        detected_quads, _ = self._postprocessor(
            self._detector(_build_input_batch(_resize_pixels(pixels, width, height))), pixels.shape
        )
        quads = np.asarray(detected_quads, np.float32).reshape(-1, 4, 2)
        is_small = len(quads) > 3 and np.median(np.minimum(*_measure_quads(quads))) * scale < _SMALL_LINE_PIXELS
        return (
            self._detect_lines(pixels, 4 * max_pixels)
            if is_small and max_pixels == _DETECTOR_PIXELS and scale < 2
            else quads
        )

    def _is_upside_down(self, pixels: Pixels, quads: Pixels) -> bool:
        widest = quads[np.argsort(-_measure_quads(quads)[0])[:_SAMPLE_LINE_COUNT]]
        crops = [self._crop_line(pixels, quad)[:, : 8 * _LINE_HEIGHT] for quad in widest]
        upright = [self._recognize_line(crop) for crop in crops]
        if min(confidence for _, confidence in upright) >= _UPRIGHT_CONFIDENCE:
            return False
        rotated = [self._recognize_line(crop[::-1, ::-1]) for crop in crops]
        upright_score, rotated_score = (
            sum(len(text) * line_confidence**4 for text, line_confidence in lines) for lines in (upright, rotated)
        )
        return rotated_score > 1.1 * upright_score

    def _crop_line(self, pixels: Pixels, quad: Pixels) -> Pixels:
        width, height = (max(1, round(side[0])) for side in _measure_quads(quad[None]))
        corners = np.array([[0, 0], [width, 0], [width, height], [0, height]], np.float32)
        transform = cv2.getPerspectiveTransform(quad.astype(np.float32), corners)
        line: Pixels = cv2.warpPerspective(pixels, transform, (width, height), borderMode=cv2.BORDER_REPLICATE)
        if height > 2.5 * width:  # vertical text
            line = np.ascontiguousarray(np.rot90(line))
        return _resize_pixels(
            line, min(_MAX_LINE_WIDTH, max(8, _LINE_HEIGHT * line.shape[1] // len(line))), _LINE_HEIGHT
        )

    def _recognize_line(self, line: Pixels) -> tuple[str, float]:
        padded = np.pad(line, ((0, 0), (0, -line.shape[1] % _WIDTH_STEP)), constant_values=128)
        probabilities = self._recognizer(_build_input_batch(padded))[0]
        best_indices = probabilities.argmax(axis=1)
        # a character spans several steps
        steps = np.flatnonzero((best_indices != 0) & (np.diff(best_indices, prepend=0) != 0))
        text = "".join(self._alphabet[index] for index in best_indices[steps]).strip()
        return text, float(probabilities[steps, best_indices[steps]].mean()) if text else 0.0


def _deskew_quads(quads: Pixels) -> Pixels:
    """Rotate `quads` to cancel the median skew angle of the page."""
    widths, _ = _measure_quads(quads)
    top_edges = (quads[:, 1] - quads[:, 0])[widths >= np.median(widths)]
    angle = np.median(np.arctan2(top_edges[:, 1], top_edges[:, 0]))
    return quads @ np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])  # type: ignore[no-any-return]


get_engine = functools.cache(RapidOcrEngine)
