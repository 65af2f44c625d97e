"""Checks that the private names of Ray and Docling that the source uses still exist."""

import inspect
import io

from corpuscle.ray_jobs import cluster  # noqa: F401  # isort: skip (it sets what Ray reads on import)

from ray import serve
from ray._private.node import Node
from ray.serve._private.client import ServeControllerClient

from corpuscle.parsing.formats.office.docling_internals import get_backend
from corpuscle.ray_jobs import ray_internals
from corpuscle.serve import ray_internals as serve_internals


def test_patched_ray_names_exist():
    with ray_internals.preserve_signal_handlers(), ray_internals.use_minimal_node([]):  # `patch` checks each name
        assert ray_internals.get_temp_directory().is_absolute()
    assert {"check_alive", "allow_graceful", "wait"} <= set(inspect.signature(Node.kill_all_processes).parameters)


def test_private_serve_names_exist():
    assert callable(serve_internals._get_global_client)
    assert hasattr(ServeControllerClient, "http_config")
    assert "_check_exists" in inspect.signature(serve.get_deployment_handle).parameters


def test_docling_input_document_exposes_its_backend():
    from docling.backend.csv_backend import CsvDocumentBackend
    from docling.datamodel.base_models import InputFormat
    from docling.datamodel.document import InputDocument

    document = InputDocument(io.BytesIO(b"a,b\n1,2\n"), InputFormat.CSV, CsvDocumentBackend, filename="file.csv")
    assert isinstance(get_backend(document), CsvDocumentBackend)
