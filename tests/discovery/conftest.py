import pytest

from tests.support.files import write_tree
from tests.support.inline import run_ingest


@pytest.fixture
def source_updater(corpus, tmp_path):
    """A function that writes {name: content} below /docs, deletes each name whose content is None, and ingests."""

    def update_source(files):
        for name in [name for name, content in files.items() if content is None]:
            (tmp_path / "docs" / name).unlink()
        source = write_tree(tmp_path / "docs", {name: data for name, data in files.items() if data is not None})
        run_ingest(corpus, source, vectors=False, allow_mass_delete=True)
        return source

    return update_source
