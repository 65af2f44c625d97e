"""Real model servers on loopback, serving SmolLM2-135M-Instruct. conda-forge has both programs."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from tests.support.models import prepare_gguf
from tests.support.processes import find_free_port, is_responding, run_server_process

SERVED_MODEL = "SmolLM2-135M-Instruct"


def _find_program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not on PATH")


@contextmanager
def run_llama_server(window_tokens=8192, log=subprocess.DEVNULL):
    """Start llama.cpp's server with one slot and yield its URL. Skip the test if `llama-server` is not on PATH."""
    port = find_free_port()
    command = [_find_program("llama-server"), "--model", prepare_gguf(), "--alias", SERVED_MODEL, "--offline"]
    # One thread: llama.cpp's threads spin at a barrier, which is very slow while other processes use the cores.
    options = ["--host", "127.0.0.1", "--port", port, "--ctx-size", window_tokens, "--parallel", 1, "--threads", 1]
    with run_server_process([*command, *options], lambda: is_responding(f"http://127.0.0.1:{port}/health"), log=log):
        yield f"http://127.0.0.1:{port}/v1"


@contextmanager
def run_ollama(home_directory, log=subprocess.DEVNULL):
    """Start Ollama with its default context length and yield its URL. Skip the test if `ollama` is not on PATH."""
    program = _find_program("ollama")
    address = f"127.0.0.1:{find_free_port()}"
    environment = {"HOME": str(home_directory), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    modelfile = home_directory / "Modelfile"
    modelfile.write_text(f"FROM {prepare_gguf()}\nPARAMETER num_thread 1\n")
    with run_server_process(
        [program, "serve"], lambda: is_responding(f"http://{address}/api/version"), environment, log
    ):
        command = [program, "create", SERVED_MODEL, "--file", modelfile]
        subprocess.run(command, env=os.environ | environment, check=True, stdout=log, stderr=log)
        yield f"http://{address}/v1"
