"""Every object prefix has an owner and a purge policy."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

import pytest

import corpuscle
from corpuscle.corpus.purge_hooks import PURGE_HOOKS
from corpuscle.schemas.errors import BadRequestError
from corpuscle.schemas.object_keys import PREFIX_DECLARATIONS, ObjectPrefix, PurgePolicy, find_prefixes
from tests.support.files import write_tree
from tests.support.inline import run_ingest

PACKAGE_DIRECTORY = Path(corpuscle.__file__).parent
STORE_METHODS = {"add_object", "add_table", "create_object", "get_object", "has_object", "list_objects"}


def find_literal_prefixes(source: str) -> Iterator[str]:
    """Yield the first segment of each key literal that `source` passes to an object store."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Call(func=ast.Attribute(value=receiver, attr=method), args=[key, *_]) if method in STORE_METHODS:
                literal = re.match(r"f?'(\w+)", ast.unparse(key.value if isinstance(key, ast.NamedExpr) else key))
                if literal and ast.unparse(receiver).endswith("store"):
                    yield literal[1]


def test_every_prefix_has_an_owner_and_a_purge_policy():
    assert set(PREFIX_DECLARATIONS) == set(ObjectPrefix)
    assert all((PACKAGE_DIRECTORY / owner).is_dir() for owner, _ in PREFIX_DECLARATIONS.values())


def test_erase_functions_cover_the_prefixes_that_require_one():
    assert {prefix for prefix, _ in PURGE_HOOKS.erase_functions} == set(find_prefixes(PurgePolicy.CALL_ERASE_FUNCTION))


@pytest.mark.parametrize("prefix", ObjectPrefix)
def test_source_under_a_corpus_prefix_is_rejected(corpus, prefix):
    source = write_tree(Path(corpus.store.uri) / prefix / "docs", {"a.txt": "text"})
    with pytest.raises(BadRequestError, match="cannot be both"):
        run_ingest(corpus, source, vectors=False)


def test_source_code_uses_no_undeclared_prefix():
    assert list(find_literal_prefixes('self._store.create_object(f"drafts2/{name}", b"")')) == ["drafts2"]
    undeclared_prefixes = {
        (path.name, prefix)
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        for prefix in find_literal_prefixes(path.read_text())
        if prefix not in ObjectPrefix
    }
    assert not undeclared_prefixes
