"""The discovery operations of the service. None accepts a path on the server's file system."""

from corpuscle.corpus.corpus import Corpus
from corpuscle.discovery.results import TagListing, TagReport, TermReport


def update_tag(
    corpus: Corpus,
    tag: str,
    paths: list[str] | None = None,
    query: str | None = None,
    folder: str = "/",
    family: bool = False,
    remove: bool = False,
    note: str = "",
    *,
    user: str | None,
) -> TagReport:
    """Add a tag to the documents at `paths` or those that match `query`, or remove it."""
    return corpus.tag(tag, *paths or (), query=query, folder=folder, family=family, remove=remove, note=note, user=user)


def list_tags(corpus: Corpus, path: str = "/", history: bool = False, *, user: str | None) -> TagListing:
    """List the tags of a document or folder, or with `history` who changed them and when."""
    return corpus.tags(path, history=history, user=user)


def report_terms(
    corpus: Corpus,
    terms: list[str],
    folder: str = "/",
    since: str | None = None,
    until: str | None = None,
    snapshot: int | None = None,
    *,
    user: str | None,
) -> TermReport:
    """Report each search term's documents, documents with family and unique hits."""
    return corpus.terms(terms, folder=folder, since=since, until=until, snapshot=snapshot, user=user)
