"""CPU inference with OpenVINO. Each model is exported once."""

import threading
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import openvino

from corpuscle.models.encoders.batching import INPUT_NAMES, ForwardFunction, Matrix, ModelInputs

if TYPE_CHECKING:
    import torch

BATCH_TOKENS = 1024  # larger batches exceed the CPU cache and run slower

# OpenVINO's first call releases the GIL while it holds a C++ lock. A second thread would wait for that lock while
# holding the GIL, which is a deadlock.
_first_call_lock = threading.Lock()


def export_model(model: torch.nn.Module, output_name: str, example: dict[str, Any], directory: Path) -> None:
    """Export `model`, including pooling, to `directory`/model.xml.

    `model` must map a dict of features, such as `example`, to a dict that contains `output_name`.
    """
    import torch

    input_names = [name for name in INPUT_NAMES if name in example]

    class PositionalWrapper(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: torch.Tensor) -> Any:
            return self.model(dict(zip(input_names, tensors, strict=True)))[output_name]

    onnx_directory = directory / "traced"
    onnx_directory.mkdir()
    with warnings.catch_warnings(action="ignore"):  # tracer warnings; the caller validates the result instead
        torch.onnx.export(
            PositionalWrapper().eval(),
            tuple(example[name] for name in input_names),
            str(onnx_directory / "model.onnx"),
            input_names=input_names,
            dynamic_axes={name: {0: "batch", 1: "tokens"} for name in input_names},
            dynamo=False,
        )
    openvino.save_model(
        openvino.Core().read_model(onnx_directory / "model.onnx"), directory / "model.xml", compress_to_fp16=False
    )
    for path in onnx_directory.iterdir():
        path.unlink()
    onnx_directory.rmdir()


def list_precisions() -> list[str]:
    """List the precisions that this CPU supports natively, fastest first."""
    capabilities = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    return ["bf16", "f32"] if "BF16" in capabilities else ["f32"]


def compile_model(directory: Path, precision: str, threads: int) -> ForwardFunction:
    """Compile the model in `directory` to a thread-safe function. `threads=0` uses all cores."""
    config = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    compiled_model = openvino.Core().compile_model(directory / "model.xml", "CPU", config)
    input_names = [next(name for name in port.get_names() if name in INPUT_NAMES) for port in compiled_model.inputs]
    request = compiled_model.create_infer_request()
    request_lock = threading.Lock()

    def forward(inputs: ModelInputs) -> Matrix:
        with request_lock:
            output: Matrix = request.infer([inputs[name] for name in input_names])[0]
        return output

    with _first_call_lock:
        forward(dict.fromkeys(input_names, np.zeros((1, 2), np.int64)))
    return forward
