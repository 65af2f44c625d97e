"""Schemathesis sends every route both valid and invalid requests."""

import os

import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error

from corpuscle import Corpus
from tests.support.chat import run_chat_server
from tests.support.files import EXAMPLES
from tests.support.inline import run_ingest
from tests.support.service import build_test_api, make_auth_headers, serve_on_loopback

EXAMPLES_PER_ROUTE = int(os.environ.get("API_EXAMPLES", "4"))
# Generated paths rarely exist, so most requests would stop at a 404.
PATHS = ["/", "/examples", "/examples/agreements/amendment-1.pdf", "/home/dana", "/home/dana/a.md", "/home/dana/b/c.md"]


def respond_with_no_result(request):
    return {"verdict": "skip"} if "verdict" in str(request["response_format"]) else {"not_found": "Nothing."}


@pytest.fixture(scope="module")
def service(isolated, tmp_path_factory):
    run_ingest(corpus := Corpus(tmp_path_factory.mktemp("fuzzed")), EXAMPLES, vectors=False)
    token = corpus.add_user("dana", admin=True).token
    with (
        run_chat_server(respond_with_no_result) as llm_url,
        serve_on_loopback(build_test_api(corpus, llm_url=llm_url, requests_per_minute=10**6)) as url,
    ):
        yield schemathesis.openapi.from_url(f"{url}/openapi.json"), token


def test_no_request_gets_a_server_error(service):
    schema, token = service
    operations = [result.ok() for result in schema.get_all_operations()]
    failures = []
    assert len(operations) > 45
    for operation in operations:
        cases = st.one_of(*(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode))

        @given(cases, st.sampled_from([None, *PATHS]))
        @settings(max_examples=EXAMPLES_PER_ROUTE, phases=["generate"])
        def send_case(case, path):
            for arguments in (case.body, case.query):
                if path and isinstance(arguments, dict):
                    arguments.pop("snapshot", None)
                    arguments.update({name: path for name in ("path", "folder") if name in arguments})
            response = case.call(headers=make_auth_headers(token))
            try:
                case.validate_response(response, checks=[not_a_server_error])
            except schemathesis.errors.FailureGroup:
                failures.append((case.operation.label, response.status_code, case.query, case.body))

        send_case()
    assert failures == []
