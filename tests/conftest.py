import os
import uuid

import pytest
from hypothesis import HealthCheck, settings

from corpuscle import Corpus
from corpuscle.schemas.settings import Settings
from tests.support.files import EXAMPLES, write_tree
from tests.support.inline import run_ingest
from tests.support.s3 import run_s3_server

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """Isolate tests from the developer's corpus, cluster and credentials. Only the model cache is shared."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("CORPUSCLE_", "AWS_")) or name in ("RAY_ADDRESS", "PREFECT_API_URL"):
                patch.delenv(name)
        models_directory = Settings().cache_directory / "models"
        cache_directory = tmp_path_factory.mktemp("cache")
        models_directory.mkdir(parents=True, exist_ok=True)
        (cache_directory / "models").symlink_to(models_directory)
        patch.setenv("CORPUSCLE_CACHE_DIR", str(cache_directory))
        patch.setenv("PREFECT_HOME", str(tmp_path_factory.mktemp("prefect")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.fixture(scope="session")
def s3_environment(isolated, tmp_path_factory):
    with run_s3_server(tmp_path_factory.mktemp("s3")) as environment, pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        yield environment


@pytest.fixture
def bucket(s3_environment):
    from corpuscle.storage import s3

    name = uuid.uuid4().hex
    s3.get_client().create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(params=["disk", "s3"])
def location(request, tmp_path):
    """An empty corpus location, on each back end."""
    return f"{request.getfixturevalue('bucket')}/corpus" if request.param == "s3" else str(tmp_path / "corpus")


@pytest.fixture
def corpus(tmp_path):
    return Corpus(tmp_path / "corpus")


@pytest.fixture
def view_of(corpus, tmp_path):
    """A function that ingests {name: content} at /docs and returns the view."""

    def ingest_files(files, vectors=False):
        run_ingest(corpus, write_tree(tmp_path / "docs", files), vectors=vectors)
        return corpus.view()

    return ingest_files


@pytest.fixture(scope="session")
def deal_room(isolated, tmp_path_factory):
    """The corpus of examples/, with vectors. Tests must not change it."""
    corpus = Corpus(tmp_path_factory.mktemp("deal-room"))
    run_ingest(corpus, EXAMPLES)
    return corpus
