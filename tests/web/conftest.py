"""Fixtures: the real service in a thread, a scripted chat server, and Chromium."""

import re
import shutil
import uuid
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from corpuscle import Corpus
from tests.support.chat import run_chat_server
from tests.support.files import EXAMPLES, write_tree
from tests.support.inline import run_ingest
from tests.support.service import build_test_api, make_auth_headers, serve_on_loopback

ARCHIVE = {
    "broken.pdf": b"%PDF-1.7\nthis was cut short",
    "handbook.md": "".join(f"## Rule {n}\n\n{'Keep the doors shut. ' * 20}Code word {n}x.\n\n" for n in range(1, 301)),
    "50% of #1? & more.md": "An awkward name holds the word quince.",
}
_OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--no-proxy-server", "--no-pings"]


@pytest.fixture(scope="module")
def browser():
    """Module-scoped, because no other test can start an event loop while Playwright runs."""
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("the browser tests need `chromium` on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        block_dns_flag = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[*_OFFLINE_FLAGS, block_dns_flag])


@pytest.fixture(scope="session")
def service(isolated, tmp_path_factory):
    """/examples and /archive are shared with everyone. Set `service.model` to the chat model's script."""
    directory = tmp_path_factory.mktemp("web")
    service = SimpleNamespace(model=None)
    with run_chat_server(lambda request: service.model(request)) as llm_url:
        corpus = service.corpus = Corpus(directory / "corpus", llm_url=llm_url)
        for source in (EXAMPLES, write_tree(directory / "archive", ARCHIVE)):
            run_ingest(corpus, source, vectors=False)
            corpus.share(f"/{source.name}", "everyone")
        with serve_on_loopback(build_test_api(corpus)) as service.url:
            yield service


@pytest.fixture
def new_user(service):
    def create_user():
        name = f"user-{uuid.uuid4().hex[:6]}"
        token = service.corpus.add_user(name).token

        def post(route, body=None, **request):
            return httpx.post(
                f"{service.url}/v1/{route}", json=body, headers=make_auth_headers(token), timeout=60, **request
            )

        return SimpleNamespace(name=name, token=token, home=f"/home/{name}", post=post)

    return create_user


@pytest.fixture
def user(new_user):
    return new_user()


@pytest.fixture
def page(browser, service):
    """A page that fails the test on a script error, a Content Security Policy violation or an external request."""
    errors = []
    with browser.new_context(base_url=service.url, viewport={"width": 1360, "height": 820}, locale="en-GB") as context:
        context.on("weberror", lambda error: errors.append(error.error.stack))
        context.on("dialog", lambda dialog: (errors.append(f"{dialog.type}: {dialog.message}"), dialog.accept()))
        context.on("request", lambda request: service.url in request.url or errors.append(request.url))
        context.on("console", lambda line: line.type == "error" and errors.append(line.text))
        yield context.new_page()
    assert not [error for error in errors if not re.match("Failed to load resource: .*(status of 4|ERR_FAILED)", error)]


@pytest.fixture
def visit(page, user):
    """A function that opens an address of the app, signed in as `user`."""
    page.add_init_script(f"sessionStorage.setItem('corpuscle.token', '{user.token}')")
    return lambda address: page.goto(f"/#{address}")
