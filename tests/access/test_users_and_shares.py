import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import typer
from typer.testing import CliRunner

from corpuscle import Corpus
from corpuscle.cli.commands import access, tools, workspace
from corpuscle.schemas.errors import BadRequestError, ForbiddenError, NotFoundError


def list_visible_paths(corpus, user, snapshot=None):
    return {item.path for item in corpus.view(user, snapshot).glob("**", all=True).items}


@pytest.fixture
def team(corpus, view_of):
    view_of({"hr/pay.txt": "pay", "hr/2024/review.txt": "review", "hr-old/a.txt": "old", "menu.txt": "soup"})
    for name in ("dana", "eli"):
        corpus.add_user(name)
    return corpus


def test_paths_are_private_by_default_and_shares_are_inherited(team):
    assert list_visible_paths(team, "dana") == set()
    assert [item.path for item in team.view("dana").ls("/home").items] == ["/home/dana"]
    team.add_to_group("staff", ["dana"])
    team.share("docs/hr/", "staff")
    team.share("/docs/menu.txt", "everyone")
    assert list_visible_paths(team, "dana") == {"/docs/hr/pay.txt", "/docs/hr/2024/review.txt", "/docs/menu.txt"}
    assert list_visible_paths(team, "eli") == {"/docs/menu.txt"}
    with pytest.raises(BadRequestError, match="from the share of /docs/hr;"):
        team.unshare("/docs/hr/2024", "staff")
    team.remove_from_group("staff", ["dana"])
    assert list_visible_paths(team, "dana") == {"/docs/menu.txt"}


def test_current_shares_apply_to_old_snapshots(team, view_of):
    team.share("/docs/hr", "dana")
    view_of({"hr/new.txt": "new"})
    assert len(list_visible_paths(team, "dana", 1)) == 2
    Corpus(team.store.uri).unshare("/docs/hr", "dana")
    assert list_visible_paths(team, "dana", 1) == set()


def test_sharing_requires_owner_or_admin_role(team):
    team.share("/docs", "dana")
    team.share("/docs/hr", "dana", "owner")
    team.share("/docs/hr/2024", "eli", user="dana")
    for forbidden_call in (
        lambda: team.share("/docs/hr-old", "eli", user="dana"),
        lambda: team.share("/docs/hr/2024", "everyone", user="eli"),
        lambda: team.unshare("/docs/hr", "dana", user="eli"),
        lambda: team.set_admin("eli", user="eli"),
        lambda: team.new_token("dana", user="eli"),
        lambda: team.add_to_group("staff", ["eli"], user="eli"),
        lambda: team.audit(user="eli"),
    ):
        with pytest.raises(ForbiddenError):
            forbidden_call()
    team.set_admin("eli")
    assert team.share("/docs/hr-old", "dana", user="eli").total == 2


def test_tokens_are_stored_hashed_and_can_be_revoked(location):
    corpus, server = Corpus(location), Corpus(location)
    first, second = corpus.add_user("dana"), corpus.new_token("dana")
    stored = b"".join(
        corpus.store.get_object(stored_object.key)
        for prefix in ("people/", "audit/")
        for stored_object in corpus.store.list_objects(prefix)
    )
    assert first.token.encode() not in stored
    assert server.directory.get_directory().find_token_user(first.token) == "dana"
    corpus.revoke("dana", first.tokens[0].id)
    assert [server.directory.get_directory().find_token_user(new_token.token) for new_token in (first, second)] == [
        None,
        "dana",
    ]
    corpus.remove_user("dana")
    assert server.directory.get_directory().find_token_user(second.token) is None
    with pytest.raises(NotFoundError):
        server.view("dana")


@pytest.mark.parametrize("name", ["everyone", "Dana", "dana", "a/b", "..", "", "two words", "(operator)"])
def test_invalid_or_ambiguous_user_name_is_rejected(corpus, name):
    corpus.add_user("dana")
    with pytest.raises(BadRequestError):
        corpus.add_user(name)


def test_concurrent_directory_updates_are_all_committed(team):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda number: Corpus(team.store.uri).add_user(f"user{number}"), range(6)))
    assert team.users().total == 8


def test_audit_log_records_reads_shares_and_downloads(team):
    team.share("/docs/hr", "dana")
    team.view("dana").read("/docs/hr/pay.txt")
    team.view("dana").grep("review")
    team.write("/home/dana/a.md", "wolfsbane", user="dana")
    team.download("/home/dana/a.md", user="dana")
    events = {(event.user, event.action, *event.paths) for event in team.audit(path="/docs/hr").items}
    assert events == {
        ("(operator)", "share", "/docs/hr"),
        ("dana", "read", "/docs/hr/pay.txt"),
        ("dana", "grep", "/docs/hr/2024/review.txt"),
    }
    assert [event.action for event in team.audit(path="/home").items] == ["download", "write"]
    assert "wolfsbane" not in team.audit(all=True).model_dump_json()


def test_cli_manages_users_shares_and_notes(corpus, tmp_path):
    app = typer.Typer()
    for commands in (access, workspace, tools):
        commands.register_commands(app)

    def run_command(line, *arguments, input=None):
        result = CliRunner().invoke(
            app, [*line.split(), *arguments, "--corpus", corpus.store.uri], input, catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        return result.stdout

    assert json.loads(run_command("users add dana --json"))["token"].startswith("cps_")
    run_command("groups add staff dana")
    run_command("mkdir /notes --description", "Team notes")
    assert "Broken link" in run_command("write /notes/a.md", input="\ufeff# Café\n\nSee [b](b.md).".encode())
    assert json.loads(run_command("share /notes --with staff --role owner --json"))["items"][0]["with"] == "staff"
    assert "version 2" in run_command("edit /notes/a.md --old Café --new Tea --version 1 --as dana")
    (tmp_path / "b.md").write_text("Bees.")
    run_command("upload", str(tmp_path / "b.md"), "/notes")
    assert "/notes/b.md" in run_command("grep Bees --as dana")
    assert "edit by dana" in run_command("history /notes/a.md")
    run_command("download /notes/a.md --out", str(tmp_path / "a.md"))
    assert (tmp_path / "a.md").read_text().startswith("# Tea")
    assert "staff" in run_command("users list") and "dana  edit  /notes/a.md" in run_command("audit --by dana")
