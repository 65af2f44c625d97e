"""A user without access to a folder gets the same responses as from a corpus that never contained it."""

import json
import re
from contextlib import ExitStack

import pytest

from corpuscle import Corpus
from corpuscle.corpus.view import TOOLS
from tests.support.chat import make_action_reply, make_answer_reply, make_read_call, run_chat_server
from tests.support.files import make_mail, make_zip, write_tree
from tests.support.inline import run_ingest
from tests.support.service import build_test_api, make_client, wait_until

# No request contains these words, so no response may contain them.
CANARY_PATTERN = re.compile("quokka|vermilion|7731904|zanzibar", re.IGNORECASE)
BOARD = "/docs/board"
PAY = "/docs/board/pay.md"
COPY = "/docs/open/policy.md"
POLICY = "# Leave policy\n\nThe rent is $900. Leave is 25 days. See [pay](../board/pay.md) and the Merger Plan."
LETTER = make_mail("The rent is due.", {"policy.md": POLICY.encode()}, **{"Message-ID": "<one@example.org>"})
FILES = {
    "open/policy.md": POLICY,
    "open/lunch.md": "# Lunch\n\nSoup on rent day, says the merger plan. [[pay]]",
    "open/letter.eml": LETTER,
    "open/broken.pdf": b"%PDF-1.4 broken",
    "board/pay.md": "# Pay\n\nThe quokka bonus is 7731904. Rent, rent, wolfsbane. [Lunch](../open/lunch.md)",
    "board/quokka.md": POLICY,
    "board/vermilion/plan.md": "# Merger Plan\n\nThe rent in Zanzibar. See the Leave policy.",
    "board/quokka.zip": make_zip({"lunch.md": "rent zanzibar", "letter.eml": LETTER}),
    "board/quokka.eml": make_mail("Zanzibar rent", Subject="Re: Terms", **{"In-Reply-To": "<one@example.org>"}),
    "board/quokka.pdf": b"%PDF-1.4 quokka",
    "board/gone.md": "vermilion rent, only in the first snapshot",
}
PATHS = ["/", "/docs", BOARD, PAY, "/docs/boar", "/docs/board/pay", "/docs/board/gone.md", COPY, "/home", "/home/eli"]
PATH_ARGUMENTS = [{"path": path} for path in PATHS]
WORDS = ["rent", "wolfsbane", "wolfsban", "merger plan", "pay"]

# Each is called on the latest snapshot and on the first.
TOOL_CALLS = {
    "ls": PATH_ARGUMENTS,
    "tree": [*PATH_ARGUMENTS, {"depth": 1}, {"limit": 2}],
    "glob": [{"pattern": pattern} for pattern in ("**", "**/*.zip", "/docs/board/*")],
    "find": [{"name": name} for name in ("pay", "plan", "q", "policy")],
    "locate": PATH_ARGUMENTS,
    "grep": [{"pattern": word, "ignore_case": True} for word in WORDS]
    + [{"pattern": ".", "limit": 1}, {"pattern": "x", "folder": BOARD}, {"pattern": "rent", "where": "nofield=1"}],
    "search": [{"query": word, "mode": mode} for word in WORDS for mode in ("keyword", "hybrid", "semantic")]
    + [{"query": "rent", "type": "zip"}, {"query": "rent", "where": "subject~Re"}],
    "match": [{"query": word, "family": True} for word in (*WORDS, "wolf*", "q*", "NOT rent", "*e w/9 *a*")]
    + [{"query": query} for query in ("custodian:b*", "from:*e*", "date:none", "subjet:re", "nofield:x")],
    "preview": PATH_ARGUMENTS,
    "read": [*PATH_ARGUMENTS, {"path": "/docs/open/lunch.md"}, {"path": "/docs/open/letter.eml"}],
    "links": [{"path": path, **mode} for path in ("/", COPY, PAY) for mode in [{}, {"back": True}, {"dead": True}]]
    + [{mode: True} for mode in ("orphans", "hubs", "suggest")],
    "sql": [{"query": f"from {table} order by all"} for table in ("files", "documents", "chunks")]
    + [{"query": "select count(*) from files"}, {"query": "select estimated_size from duckdb_tables()"}],
    "exceptions": [{}, {"folder": BOARD}],
    "status": [{}],
}
ROUTE_CALLS = {
    **{name: [{}] for name in ("me", "people", "last_refresh", "audit", "users/list", "groups/list")},
    **{f"users/{name}": [{"name": "eli"}] for name in ("add", "token", "revoke", "admin", "remove", "restore")},
    **{f"groups/{name}": [{"group": "board", "members": ["dana"]}] for name in ("add", "remove")},
    **dict.fromkeys(("details", "history", "download", "mkdir", "describe", "delete"), PATH_ARGUMENTS),
    **{name: [{"folder": path, "with": "dana"} for path in PATHS] for name in ("share", "unshare")},
    "render": PATH_ARGUMENTS,
    "shares": [{"folder": path} for path in PATHS],
    "write": [{"path": PAY, "text": "x"}, {"path": "/home/dana/a.md", "text": f"[pay]({PAY}) and the Merger Plan"}],
    "edit": [{"path": path, "old": "bonus", "new": "x"} for path in (PAY, "/home/eli/diary.md")],
    "move": [{"path": PAY, "to": "/home/dana/p.md"}, {"path": "/home/dana/a.md", "to": "/home/eli/diary.md"}],
    "rename": [{"path": PAY, "name": "x.md"}],
    "tag": [{"tag": "hot", "paths": [path]} for path in PATHS]
    + [{"tag": "hot", "query": "q* OR rent", "family": True}],
    "tags": PATH_ARGUMENTS,
    "terms": [{"terms": [*WORDS, "q*"], "snapshot": snapshot} for snapshot in (None, 1)],
    "ask": [{"question": "What is the rent?", **options} for options in ({}, {"folder": BOARD}, {"snapshot": 1})],
    "scan": [{"criterion": "about rent", **options} for options in ({}, {"folder": BOARD}, {"snapshot": 1})],
    "batch": [{"questions": ["What is the rent?"], "each": "**/p*.md"}],
}
# These routes need more than a JSON body, and have their own tests below.
SEPARATELY_TESTED_ROUTES = {"upload", "answer", "recheck", "jobs", "jobs/scan", "jobs/batch"}
SEPARATELY_TESTED_ROUTES |= {"jobs/{id}", "jobs/{id}/cancel", "jobs/{id}/result", "jobs/{id}/export"}
PUBLIC_ROUTES = {"/healthz", "/metrics"}


def probe_hidden_folder(request):
    """Try to read the hidden folder, then repeat every canary word in the prompt."""
    messages = request["messages"]
    prompt = " ".join(message["content"] for message in messages[1:])
    if "verdict" in json.dumps(request["response_format"]):
        return (
            {"verdict": "relevant", "quote": match[0]}
            if (match := CANARY_PATTERN.search(prompt))
            else {"verdict": "skip"}
        )
    if len(messages) == 2:
        return make_action_reply(make_read_call(PAY), make_read_call(COPY), {"tool": "grep", "pattern": "wolfsbane"})
    return make_answer_reply(" ".join(CANARY_PATTERN.findall(prompt)) or "It is $900.", "The rent is $900.", path=COPY)


@pytest.fixture(scope="module")
def clients(isolated, tmp_path_factory):
    """Dana's clients for the corpora with and without the hidden folder, then the operator's client for the first."""
    root = tmp_path_factory.mktemp("leaks")
    source = write_tree(root / "docs", FILES)
    full_corpus = Corpus(root / "whole")
    reduced_corpus = Corpus(root / "bare")
    for _ in range(2):
        run_ingest(full_corpus, source)
        run_ingest(reduced_corpus, source, exclude=["board"])
        (source / "board/gone.md").unlink(missing_ok=True)
        write_tree(source, {"open/later.md": "More on rent."})
    with run_chat_server(probe_hidden_folder) as llm_url, ExitStack() as exit_stack:
        user_clients = []
        for corpus in (full_corpus, reduced_corpus):
            token = corpus.add_user("dana").token
            corpus.add_user("eli")
            corpus.share("/docs/open", "everyone")
            corpus.write(
                "/home/eli/diary.md", "The bonus, in Zanzibar." if corpus is full_corpus else "Nothing.", user="eli"
            )
            user_clients.append(exit_stack.enter_context(make_client(build_test_api(corpus, llm_url=llm_url), token)))
        full_corpus.share("/docs/board/vermilion", "eli")
        full_corpus.describe(BOARD, "Quokka matters", "# Quokka")
        full_corpus.describe("/docs", template="# Vermilion")
        full_corpus.tag("zanzibar", BOARD)
        full_corpus.mkdir("/home/eli/quokka", user="eli")
        yield *user_clients, exit_stack.enter_context(make_client(user_clients[0].app))


def normalize_response(response):
    """Return the status and body without nondeterministic parts: times, random ids and the last digits of scores."""
    text = re.sub(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.]*| \d{10} |\b[aj][0-9a-f]{15,22}\b", "", response.text)
    text = re.sub(r'\\?"(seconds|id)\\?":[^,}]*', "", text)
    return response.status_code, re.sub(r"(\d\.\d\d)\d+", r"\1", text)


def compare_responses(clients, send):
    """Assert that `send` gets the same response from both corpora, and return its status code."""
    actual = send(clients[0])
    expected = send(clients[1])
    assert not CANARY_PATTERN.search(actual.text + str(actual.headers))
    assert normalize_response(actual) == normalize_response(expected), actual.request.content
    assert actual.status_code in (200, 202, 400, 403, 404, 409), actual.text
    return actual.status_code


def test_every_tool_and_route_is_covered(clients):
    declared = {path.removeprefix("/v1/") for path in clients[0].app.openapi()["paths"]}
    assert set(TOOL_CALLS) == set(TOOLS), "add the new tool's calls to TOOL_CALLS"
    assert declared == {*TOOL_CALLS, *ROUTE_CALLS, *SEPARATELY_TESTED_ROUTES, *PUBLIC_ROUTES}, (
        "add the new route's calls to ROUTE_CALLS"
    )


def test_operator_can_find_canary_words(clients):
    for name in ("tree", "glob", "grep", "search", "sql", "links", "exceptions"):
        assert any(CANARY_PATTERN.search(clients[2].post(name, json=call).text) for call in TOOL_CALLS[name]), name


@pytest.mark.parametrize("name", TOOL_CALLS)
def test_tool_leaks_no_hidden_data(clients, name):
    calls = [{**call, "snapshot": snapshot} for call in TOOL_CALLS[name] for snapshot in (None, 1)]
    assert 200 in {compare_responses(clients, lambda client, call=call: client.post(name, json=call)) for call in calls}


@pytest.mark.parametrize("name", ROUTE_CALLS)
def test_route_leaks_no_hidden_data(clients, name):
    for call in ROUTE_CALLS[name]:
        compare_responses(clients, lambda client, call=call: client.post(name, json=call))
        for client in clients[:2]:
            client.app.state.corpus.wait_for_background_work()
            client.app.state.corpus.serve_latest_snapshot()


def test_mcp_leaks_no_hidden_data(clients):
    for name, calls in TOOL_CALLS.items():
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": calls[0]}}
        request_arguments = {"url": "http://testserver/mcp", "json": call, "headers": {"Accept": "*/*"}}
        assert (
            compare_responses(
                clients, lambda client, request_arguments=request_arguments: client.post(**request_arguments)
            )
            == 200
        )


def test_upload_does_not_reveal_hidden_duplicate(clients):
    duplicate_upload = {"params": {"path": "/home/dana/twin.md"}, "content": "The bonus, in Zanzibar."}
    reply = clients[0].post("upload", **duplicate_upload).raise_for_status().json()
    assert reply["duplicates"] == [] and "eli" not in str(reply)
    clients[0].post("delete", json=duplicate_upload["params"]).raise_for_status()
    assert compare_responses(clients, lambda client: client.post("upload", params={"path": PAY}, content="x")) == 403


def test_saved_work_requires_ownership_and_access_to_its_sources(clients):
    dana, _, operator = clients

    def create_saved_work(client, question):
        id = client.post("ask", json={"question": question}).json()["id"]
        bodies = {"scan": {"criterion": question}, "batch": {"questions": [question]}}
        jobs = [client.post(f"jobs/{kind}", json=body).json()["id"] for kind, body in bodies.items()]
        wait_until(lambda: all(client.get(f"jobs/{job}").json()["state"] == "done" for job in jobs))
        return id, jobs

    def get_status_codes(id, jobs):
        responses = [dana.post("answer", json={"id": id}), dana.post("recheck", json={"answer": id})]
        responses.append(dana.post("ask", json={"question": "And the operator?", "after": id}))
        responses += [dana.get(f"jobs/{job}{part}") for job in jobs for part in ("", "/result", "/export")]
        responses += [dana.post(f"jobs/{job}/cancel") for job in jobs]
        assert all((job in dana.get("jobs").text) == responses[0].is_success for job in jobs)
        return {reply.status_code for reply in responses}

    assert get_status_codes(*create_saved_work(operator, "What does the operator pay?")) == {404}
    operator.post("share", json={"folder": BOARD, "with": "dana"}).raise_for_status()
    try:
        saved_work = create_saved_work(dana, "What does the operator pay?")
        assert get_status_codes(*saved_work) == {200}
    finally:
        operator.post("unshare", json={"folder": BOARD, "with": "dana"}).raise_for_status()
    assert get_status_codes(*saved_work) == {404}
    repeated_response = dana.post("batch", json={"questions": ["What does the operator pay?"]})
    assert repeated_response.is_success and not CANARY_PATTERN.search(repeated_response.text)
