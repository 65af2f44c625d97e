import random
import shutil
import threading

import pytest

from corpuscle import Corpus
from corpuscle.ingest.executor import LocalExecutor
from corpuscle.maintenance.compaction import compact_corpus
from corpuscle.query.cache_warming import warm_catalog
from corpuscle.query.catalog import incremental_tables
from corpuscle.query.catalog.catalog import Catalog
from corpuscle.query.catalog.directories import get_directory_table
from corpuscle.query.metadata import versions
from corpuscle.query.references import graph, names, title_mentions
from corpuscle.query.search import name_matching
from tests.support.files import make_pdf, write_tree
from tests.support.inline import run_ingest

DIRECTORIES = ["", "acme/", "acme/exhibits/", "acme-old/", "globex/", "globex/guide/"]
NAMES = ["spa.md", "spa v2.md", "README.md", "ExhibitA.txt", "INV-2024-007.txt", "budget.txt", "mail.eml", "guide.md"]
TITLES = ["Escrow Agreement", "Exhibit B - Plans", "Schedules to the Lease", "Side Letter", "Purchase Agreement"]
LINES = [
    "See Exhibit A and Exhibit B.",
    "Under the Acme Escrow Agreement and the Side Letter.",
    "Pay invoice INV-2024-007, as in budget.txt.",
    "[one](spa.md) [two](../guide) [three](guide/) [four](/exhibits) [[Side Letter]]",
    "## Schedule 2\n\nThe rent.",
    "Schedule 2 to the Lease applies, and Exhibit C of the Purchase Agreement.",
    "## Exhibit C\n\nThe plans.",
]
MAIL = (
    "From: a@example.com\nSubject: {}\nContent-Type: multipart/mixed; boundary=b\n\n--b\n\n{}\n"
    "--b\nContent-Disposition: attachment; filename=ExhibitB.txt\n\nplans\n--b--\n"
)
FILLER_FILES = {f"{directory}filler-{n}.txt": f"{directory} {n}" for directory in DIRECTORIES for n in range(12)}
TABLES = [
    get_directory_table,
    names.get_titles,
    names.get_name_keys,
    graph.get_edges,
    graph.get_degrees,
    name_matching._get_postings,
    title_mentions._get_title_index,
    versions._get_family_lookup,
]


def generate_files(rng, file_count):
    files = {}
    for _ in range(file_count):
        name = rng.choice(NAMES)
        title = rng.choice(TITLES)
        body = "\n\n".join(rng.sample(LINES, 3))
        files[rng.choice(DIRECTORIES) + name] = (
            MAIL.format(title, body) if name == "mail.eml" else f"# {title}\n\n{body}"
        )
    return files


def mutate_source(rng, source):
    existing = sorted(path for path in source.rglob("*.*") if "filler" not in path.name)
    for path in rng.sample(existing, 3):
        (target := source / rng.choice(DIRECTORIES) / f"{rng.choice(NAMES)}").parent.mkdir(parents=True, exist_ok=True)
        target = target.with_suffix(path.suffix)
        rng.choice([path.unlink, lambda: path.replace(target), lambda: target.write_bytes(path.read_bytes())])()  # noqa: B023
    if rng.random() < 0.3:
        shutil.rmtree(source / rng.choice(["globex/guide", "acme/exhibits"]), ignore_errors=True)
    write_tree(source, generate_files(rng, 3))


def read_tables(view):
    catalog = view.catalog
    return [
        table.rows()
        for table in (catalog.files, catalog.document_metadata, *(table(catalog).table for table in TABLES))
    ]


@pytest.fixture
def open_verified_view(tmp_path, monkeypatch):
    """A function that opens the latest view, after asserting that its tables equal those built from scratch."""

    def open_view(user=None):
        incremental_corpus = Corpus(tmp_path / "corpus", cache_dir=tmp_path / "incremental")
        rebuilt_corpus = Corpus(tmp_path / "corpus", cache_dir=tmp_path / "rebuilt")
        monkeypatch.setattr(incremental_tables, "MIN_ANCHOR_ROWS", 0)
        view = incremental_corpus.view(user)
        tables = read_tables(view)
        monkeypatch.setattr(incremental_tables, "MIN_ANCHOR_ROWS", 10**9)
        assert tables == read_tables(rebuilt_corpus.view(user))
        return view

    return open_view


@pytest.mark.parametrize(("seed", "max_runs"), [(0, 256), (1, 0), (2, 25)])
def test_incremental_tables_equal_tables_built_from_scratch(tmp_path, monkeypatch, open_verified_view, seed, max_runs):
    rng = random.Random(seed)
    source = write_tree(tmp_path / "docs", generate_files(rng, 25) | FILLER_FILES)
    run_ingest(corpus := Corpus(tmp_path / "corpus"), source, vectors=False)
    corpus.add_user("dana")
    for directory in ("/docs/acme", "/docs/globex/guide"):
        corpus.share(directory, "dana")
    monkeypatch.setattr(incremental_tables, "MAX_SMALL_DELTA_RUNS", max_runs)
    is_small_values = set()
    for step in range(6):
        for user in (None, "dana"):
            is_small_values.add((delta := open_verified_view(user).catalog.table_builder.delta) and delta.is_small)
        if step == 2:
            corpus.write("/home/dana/note.md", f"# Side Letter\n\n{LINES[1]} [x](/docs/acme/spa.md)", user="dana")
        elif step == 4:
            corpus.rollback(2)
        else:
            mutate_source(rng, source)
            run_ingest(corpus, source, vectors=False, allow_mass_delete=True)
    assert bool(max_runs) in is_small_values


def test_link_of_unchanged_file_updates_when_its_target_changes(corpus, tmp_path, open_verified_view):
    source = write_tree(tmp_path / "docs", {"a.md": "[there](sub/)", "old/b.md": "[here](./)", **FILLER_FILES})

    def ingest_and_get_target():
        run_ingest(corpus, source, vectors=False)
        return open_verified_view().links("/docs/a.md").items[0].target

    assert ingest_and_get_target() is None
    write_tree(source, {"sub/x.txt": "one"})
    assert ingest_and_get_target() == "/docs/sub"
    write_tree(source, {"sub/README.md": "two"})
    assert ingest_and_get_target() == "/docs/sub/README.md"


def test_link_to_empty_directory_is_independent_of_cache_state(corpus, open_verified_view):
    corpus.write("/notes/a.md", "[plans](plans/)")
    before = corpus.view().links("/notes/a.md")
    corpus.mkdir("/notes/plans")
    assert open_verified_view().links("/notes/a.md") == before


def test_unchanged_row_is_updated_when_its_document_changes_segment(corpus, tmp_path, open_verified_view):
    locked = {"locked.pdf": make_pdf("The wolfsbane clause", encrypt="secret")}
    run_ingest(corpus, write_tree(tmp_path / "docs", locked | FILLER_FILES), vectors=False)
    run_ingest(corpus, other := write_tree(tmp_path / "other", locked), vectors=False)
    assert not open_verified_view().grep("wolfsbane").items
    passwords = write_tree(tmp_path, {"passwords": "secret"}) / "passwords"
    run_ingest(Corpus(corpus.store.uri, password_file=passwords), other, vectors=False)
    assert (view := open_verified_view()).catalog.table_builder.delta and view.grep("wolfsbane").items


def test_building_one_catalog_does_not_block_another(view_of, corpus, monkeypatch):
    view_of({"a.txt": "one"}).ls()
    corpus.write("/notes/b.md", "two")
    started = threading.Event()
    release = threading.Event()
    original = Catalog._read_files

    def read_files_blocking(catalog):
        started.set()
        release.wait(30)
        return original(catalog)

    monkeypatch.setattr(Catalog, "_read_files", read_files_blocking)
    corpus.add_user("dana")
    (thread := threading.Thread(target=corpus.view("dana").ls)).start()
    started.wait(30)
    assert Corpus(corpus.store.uri).view(snapshot=1).ls().items and thread.is_alive()
    release.set()
    thread.join()


def test_small_change_reads_no_old_file_table_and_writes_no_catalog(tmp_path, monkeypatch):
    monkeypatch.setattr(incremental_tables, "MIN_ANCHOR_ROWS", 0)
    corpus = Corpus(tmp_path / "corpus")
    run_ingest(corpus, write_tree(tmp_path / "docs", generate_files(random.Random(0), 20)), vectors=False)
    warm_catalog(before := corpus.view())
    before.catalog.document_metadata.head()
    read_refs = []
    original = corpus.store.read_table
    monkeypatch.setattr(
        corpus.store, "read_table", lambda ref, *columns: read_refs.append(ref) or original(ref, *columns)
    )
    corpus.write("/notes/one.md", "# Wolfsbane\n\nNothing else.")
    assert (after := corpus.view()).search("wolfsbane", mode="names").items[0].path == "/notes/one.md"
    assert read_refs and not set(read_refs) & set(before.snapshot.list_file_tables())
    assert not after.cache.has_entry(f"{after.catalog.id}-files")


def test_catalog_stays_valid_after_anchor_is_compacted_or_evicted(tmp_path, monkeypatch):
    monkeypatch.setattr(incremental_tables, "MIN_ANCHOR_ROWS", 0)
    corpus = Corpus(tmp_path / "corpus")
    run_ingest(corpus, write_tree(tmp_path / "docs", generate_files(random.Random(0), 20)), vectors=False)
    for number in range(2):
        corpus.write(f"/notes/{number}.md", f"# Note {number}\n\n{LINES[0]}")
    expected = corpus.view().links(all=True)
    shutil.rmtree(corpus.view().cache.root)
    assert Corpus(corpus.store.uri).view().links(all=True) == expected
    compact_corpus(corpus.settings, LocalExecutor())
    assert corpus.view().links(all=True) == expected
