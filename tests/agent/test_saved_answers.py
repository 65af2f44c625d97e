import json

import pytest
from typer.testing import CliRunner

from corpuscle import Corpus
from corpuscle.access.permissions import Access
from corpuscle.agent.saved_answers import load_answer
from corpuscle.cli.main import app
from corpuscle.schemas.errors import NotFoundError, UnavailableError
from tests.support.chat import ScriptedModel, make_action_reply, make_answer_reply, make_read_call
from tests.support.files import write_tree
from tests.support.inline import run_ingest

RENT = "The rent is $45,000"
FILES = {"lease.txt": f"{RENT} a year.", "other.txt": "Cats sleep.", "more.txt": "Dogs bark."}


def ask_rent_question(view, **options):
    return view.ask(
        "Rent?",
        model=ScriptedModel(make_action_reply(make_read_call("/docs/lease.txt")), make_answer_reply("$45,000", RENT)),
        **options,
    )


@pytest.mark.parametrize(
    ("files", "status", "is_valid"),
    [
        ({"lease.txt": FILES["lease.txt"]}, "unchanged", True),
        ({"renamed.txt": FILES["lease.txt"]}, "moved", True),
        ({"lease.txt": f"{RENT},000 for the tower. {RENT} for the shed."}, "kept", True),
        ({"lease.txt": f"{RENT},000 a year."}, "changed", False),
        ({"lease.txt": "The rent is $46,000 a year, now.", "old.txt": FILES["lease.txt"]}, "changed", False),
        ({}, "removed", False),
    ],
)
def test_recheck_reports_status_of_each_quote(view_of, tmp_path, files, status, is_valid):
    saved = ask_rent_question(view_of(FILES))
    (tmp_path / "docs/lease.txt").unlink()
    result = view_of(files).recheck(saved.id)
    assert ([item.status for item in result.items], result.stands) == ([status], is_valid)


def test_saved_answer_loads_for_owner_only(location, tmp_path):
    run_ingest(corpus := Corpus(location), write_tree(tmp_path / "docs", FILES), vectors=False)

    def open_user_view(user, root="/docs"):
        user_view = Corpus(location).view()
        user_view.access = Access(user, False, (root,))
        return user_view

    answer = ask_rent_question(open_user_view("dana"))
    saved = load_answer(open_user_view("dana"), answer.id)
    assert saved.answer == answer and answer.citations[0].content_id in saved.sources.content_ids
    denied_requests = [
        (open_user_view("eli"), answer.id),
        (open_user_view("dana", "/docs/lease.txt"), answer.id),
        (corpus.view(), "../snapshots/1"),
    ]
    for context, answer_id in denied_requests:
        with pytest.raises(NotFoundError):
            load_answer(context, answer_id)


def test_purge_erases_existing_and_concurrent_answers(view_of, corpus):
    view = view_of(FILES)
    assert ask_rent_question(view).id
    concurrent_answer = ask_rent_question(
        view, on_step=lambda step: step.number == 2 and corpus.purge("/docs/lease.txt")
    )
    assert (concurrent_answer.id, corpus.store.list_objects("answers/")) == (None, [])


def test_answer_is_returned_when_not_saved(view_of, corpus, monkeypatch):
    view = view_of(FILES)
    assert ask_rent_question(view, save=False).id is None

    def raise_read_only(*_):
        raise UnavailableError("read-only")

    monkeypatch.setattr(view.store, "create_object", raise_read_only)
    result = ask_rent_question(view)
    assert (result.status, result.id, corpus.store.list_objects("answers/")) == ("answered", None, [])
    assert "not saved" in result.render()


def test_recheck_command_accepts_id_or_utf16_file(view_of, corpus, tmp_path):
    saved = ask_rent_question(view_of(FILES))
    file = tmp_path / "answer.json"
    file.write_text(saved.model_dump_json() + "\r\n", "utf-16")
    for argument in (saved.id, str(file)):
        invocation = CliRunner().invoke(app, ["recheck", argument, "--corpus", corpus.store.uri, "--json"])
        assert json.loads(invocation.stdout)["stands"] is True
    file.write_text("{}")
    assert "does not contain an answer" in str(CliRunner().invoke(app, ["recheck", str(file)]).exception)
