"""Random sequences of operations and crashes, compared with an in-memory reference model."""

import random
from contextlib import suppress

import pytest

from corpuscle import Corpus
from corpuscle.schemas.errors import BadRequestError
from corpuscle.storage import s3, snapshots
from corpuscle.utils.paths import is_within
from tests.support.corpora import SimulatedCrash, crash_at_write, find_objects_containing, read_file_table, read_texts
from tests.support.files import write_tree
from tests.support.inline import run_ingest

NAMES = [f"{directory}/{n}.txt" for directory in ("a", "a-b", "c/d") for n in range(4)]


class ReferenceModel:
    def __init__(self, corpus, source, seed):
        self.corpus = corpus
        self.source = source
        self.random = random.Random(seed)
        self.source_texts = {}  # the text of each source file, by name
        self.history = {}  # the expected texts of each snapshot, by number
        self.purged_paths = set()
        self.erased_texts = set()
        for name in NAMES[::2]:
            self.write_file(name, self.generate_text())
        self.refresh_corpus()

    def generate_text(self):
        return f"w{self.random.getrandbits(48):x}w"

    def write_file(self, name, text):
        """Write `text` to the source file `name`, or delete the file if `text` is None."""
        if str(self.source).startswith("s3://"):
            bucket, prefix = s3.split_uri(self.source)
            s3.get_client().put_object(Bucket=bucket, Key=prefix + name, Body=text or "")
            if text is None:
                s3.get_client().delete_object(Bucket=bucket, Key=prefix + name)
        else:
            write_tree(self.source, {name: text or ""})
            if text is None:
                (self.source / name).unlink()
        self.source_texts = {other: content for other, content in {**self.source_texts, name: text}.items() if content}

    def change_source(self):
        name, other = self.random.sample(NAMES, 2)
        previous_texts = [text for expected_texts in self.history.values() for text in expected_texts.values() if text]
        kind = self.random.choice(["write", "write", "restore", "copy", "rename", "delete"])
        text = {"write": self.generate_text(), "restore": self.random.choice(previous_texts or [None]), "delete": None}
        self.write_file(name, text.get(kind, self.source_texts.get(other)))
        if kind == "rename":
            self.write_file(other, None)

    @property
    def latest_texts(self):
        return self.history[max(self.history)]

    def run_operation(self, operation, expected_texts):
        """Run `operation`, with a crash in one run of three. Any snapshot it commits must have `expected_texts`."""
        with (
            suppress(SimulatedCrash),
            crash_at_write(nth=self.random.randint(1, 25) if self.random.random() < 1 / 3 else 10**9),
        ):
            operation()
            assert read_texts(self.corpus) == expected_texts
        self.history = {
            n: self.history.get(n, expected_texts)
            for n in snapshots.load_snapshot(self.corpus.store).list_readable_numbers()
        }

    def refresh_corpus(self):
        paths = {
            f"/docs/{name}": None if text in self.erased_texts else text for name, text in self.source_texts.items()
        }
        expected_texts = {
            path: text for path, text in paths.items() if not any(is_within(path, p) for p in self.purged_paths)
        }
        vectors = self.random.random() < 0.5

        def ingest_source():
            run_ingest(self.corpus, self.source, vectors=vectors, allow_mass_delete=True)

        if not self.history:
            ingest_source()
        self.run_operation(ingest_source, expected_texts)

    def compact_corpus(self):
        self.run_operation(self.corpus.compact, self.latest_texts)

    def collect_garbage(self):
        self.run_operation(lambda: self.corpus.gc(keep_days=0), self.latest_texts)

    def restore_snapshot(self):
        number = self.random.choice(list(self.history))
        self.run_operation(lambda: self.corpus.rollback(number), self.history[number])

    def purge_path(self):
        path = f"/docs/{self.random.choice(NAMES)}"
        ids = {
            number: dict(read_file_table(self.corpus, number).select("path", "file_id").rows())
            for number in self.history
        }
        purged_file_ids = {ids[n][path] for n in ids if path in ids[n]} - {
            id for p, id in ids[max(ids)].items() if p != path
        }
        versions = {
            text for n in ids for p, text in self.history[n].items() if p == path or ids[n][p] in purged_file_ids
        }
        erased_texts = versions - {None} - {text for p, text in self.latest_texts.items() if p != path}
        try:
            self.corpus.purge(path)
        except BadRequestError:
            assert not versions
            return
        self.purged_paths.add(path)
        self.erased_texts |= erased_texts
        for number, expected_texts in self.history.items():
            self.history[number] = {
                p: text for p, text in expected_texts.items() if p != path and text not in erased_texts
            }
        self.run_operation(lambda: None, self.latest_texts)
        assert not [key for text in erased_texts for key in find_objects_containing(self.corpus.store, text)]


@pytest.mark.parametrize("seed", range(3))
def test_every_snapshot_matches_the_reference_model(location, seed, tmp_path, monkeypatch):
    monkeypatch.setattr("corpuscle.ingest.file_tables.ROWS_PER_TABLE", 2)
    on_s3 = location.startswith("s3://")
    source = location.replace("/corpus", "/docs") if on_s3 else tmp_path / "docs"
    model = ReferenceModel(Corpus(location, max_small_segments=3), source, f"{on_s3}{seed}")
    weights = {
        model.change_source: 12,
        model.refresh_corpus: 6,
        model.compact_corpus: 1,
        model.collect_garbage: 2,
        model.restore_snapshot: 1,
        model.purge_path: 1,
    }
    for step in model.random.choices(list(weights), list(weights.values()), k=40 if on_s3 else 80):
        step()
        if step != model.change_source:
            number = model.random.choice(list(model.history))
            assert read_texts(model.corpus, number) == model.history[number]
    assert {number: read_texts(model.corpus, number) for number in model.history} == model.history
    assert model.corpus.verify().problems == []
    matching_paths = {hit.path for hit in model.corpus.view().grep("^w", all=True).items}
    assert matching_paths == {path for path, text in model.latest_texts.items() if text}
