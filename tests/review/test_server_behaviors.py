"""Each known behavior of model servers gives `ask`, `scan` and `batch` a right result or a clear failure.

Once the server is repaired, the same request gives the right result, so no failure was cached.
"""

import re
import shutil
from dataclasses import dataclass, field

import pytest

from corpuscle import Corpus
from corpuscle.models.chat import factory, openai_client
from tests.support.chat import make_action_reply, make_answer_reply, make_read_call
from tests.support.files import write_tree
from tests.support.inline import run_ingest
from tests.support.processes import find_free_port
from tests.support.providers import PROVIDERS, count_tokens, run_provider
from tests.support.reviews import CLAUSE, classify_by_clause
from tests.support.service import build_test_api, make_client

RENT = "The rent is $100."
FILLER = " ".join(f"Bicycle {number} is parked in the yard." for number in range(200))
FILES = {
    "lease.txt": f"{RENT} {CLAUSE}",
    "sublease.txt": f"A sublease. {CLAUSE}",
    "yard-1.txt": f"North yard. {FILLER}",
    "yard-2.txt": f"South yard. {FILLER}",
}
REQUESTS = {
    "ask": {"question": "What is the rent?"},
    "scan": {"criterion": "has a change of control clause"},
    "batch": {"questions": ["What is the rent?", "How much is the rent?"]},
}
EXPECTED_RESULTS = {"ask": "$100", "scan": (["/docs/lease.txt", "/docs/sublease.txt"], 1), "batch": ["$100", "$100"]}


def respond_correctly(request):
    """Classify by the clause, or read the lease and 4,000 more tokens, so that a truncated prompt loses the rent."""
    messages = request["messages"]
    if "Criterion:" in messages[0]["content"]:
        return classify_by_clause(messages)
    if len(messages) == 2:
        return make_action_reply(
            *(make_read_call(f"/docs/{name}") for name in ("lease.txt", "yard-1.txt", "yard-2.txt"))
        )
    if messages[0]["role"] == "user" or RENT not in messages[-1]["content"]:
        return {"not_found": "No rent is stated."}
    return make_answer_reply("$100", RENT, path="/docs/lease.txt")


def respond_with_endless_reply(request):
    return '{"verdict": "relevant", "quote": "' + "again and " * 20_000


def truncate_relevant_replies(request):
    is_relevant = any(CLAUSE in message["content"] for message in request["messages"])
    return respond_with_endless_reply(request) if is_relevant else respond_correctly(request)


@dataclass(frozen=True)
class Behavior:
    provider: str = "vllm"
    attributes: dict = field(default_factory=dict)  # of the ProviderServer, until it is repaired
    expected_error: str | None = None  # a regular expression; None if the first result must be right
    settings: dict = field(default_factory=dict)  # of the first run only


UNUSABLE = "no usable|did not reply in the JSON"
SHORT_TIMEOUT = {"llm_timeout_seconds": 0.5}
BEHAVIORS = {
    # Rejected parameters and schemas, hidden reasoning, unlisted models and Ollama's default window.
    **{name: Behavior(name) for name in PROVIDERS},
    "long reasoning": Behavior("openai", {"reasoning_tokens": 12_000}),
    "inline reasoning that mentions a verdict": Behavior(attributes={"inline_reasoning": True}),
    "endless reasoning": Behavior(
        attributes={"inline_reasoning": True, "reasoning_tokens": 10**5}, expected_error=UNUSABLE
    ),
    "all replies cut off": Behavior(attributes={"respond": respond_with_endless_reply}, expected_error=UNUSABLE),
    "some replies cut off": Behavior(attributes={"respond": truncate_relevant_replies}, expected_error=UNUSABLE),
    "refusal in prose": Behavior("anthropic", {"respond": lambda _: "I cannot help with that."}, UNUSABLE),
    "empty reply": Behavior(attributes={"respond": lambda _: ""}, expected_error=UNUSABLE),
    "content filter": Behavior("azure", {"respond": lambda _: (400, "content_filter")}, "content filter"),
    "server error": Behavior(attributes={"respond": lambda _: (500, "engine died")}, expected_error="500"),
    "rate limit": Behavior("openai", {"respond": lambda _: (429, "Rate limit reached")}, "429"),
    "wrong key": Behavior("openai", {}, "refused the key", {"llm_api_key": "wrong"}),
    "disconnect in mid-reply": Behavior(attributes={"fault": "disconnect"}, expected_error="model server"),
    "hang": Behavior("vllm", {"fault": "hang"}, "not answering", SHORT_TIMEOUT),
    "hang past the question's deadline": Behavior(
        "vllm", {"fault": "hang"}, "not answering", {"llm_timeout_seconds": 3, "max_question_seconds": 2}
    ),
    "stall in mid-reply": Behavior("vllm", {"fault": "stall"}, "not answering", SHORT_TIMEOUT),
    "only keep-alive comments": Behavior("vllm", {"fault": "keep_alive"}, "not answering", SHORT_TIMEOUT),
}


@pytest.fixture(scope="module")
def ingested_directory(isolated, tmp_path_factory):
    directory = tmp_path_factory.mktemp("server-behaviors")
    run_ingest(Corpus(directory / "corpus"), write_tree(directory / "docs", FILES), vectors=False)
    return directory / "corpus"


def run_operations(corpus_directory, settings):
    """Return the result of each operation in the form of EXPECTED_RESULTS, or a RuntimeError with its message."""
    results = {}
    with make_client(build_test_api(Corpus(corpus_directory, **settings))) as client:
        for operation, request in REQUESTS.items():
            response = client.post(f"/{operation}", json=request)
            body = response.json()
            if response.status_code == 503 or body.get("status") == "error":
                results[operation] = RuntimeError(body.get("error") or body["answer"])
            elif response.status_code != 200:
                results[operation] = body
            elif operation == "scan":
                paths = [item["path"] for item in body["items"] if item["verdict"] != "skip"]
                results[operation] = (paths, body["recall"]["low"])
            else:
                results[operation] = body["answer"] if operation == "ask" else [row["answer"] for row in body["items"]]
    return results


@pytest.mark.parametrize("name", BEHAVIORS)
def test_result_is_correct_or_clear_failure_and_rerun_is_correct(name, ingested_directory, tmp_path, monkeypatch):
    behavior = BEHAVIORS[name]
    corpus_directory = shutil.copytree(ingested_directory, tmp_path / "corpus")
    monkeypatch.setattr(
        factory, "DEFAULT_REGISTRY", factory.ChatModelRegistry()
    )  # a port may be reused by another provider's mock
    monkeypatch.setattr(openai_client, "_INITIAL_RETRY_DELAY_SECONDS", 0)
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{find_free_port()}")  # loopback requests must bypass it
    for variable in ("NO_PROXY", "no_proxy", "http_proxy"):
        monkeypatch.delenv(variable, raising=False)

    with run_provider(behavior.provider, respond_correctly) as server:
        healthy_attributes = {attribute: getattr(server, attribute) for attribute in behavior.attributes}
        vars(server).update(behavior.attributes)
        results = run_operations(corpus_directory, server.settings | behavior.settings)
        if behavior.expected_error is None:
            assert results == EXPECTED_RESULTS
        else:
            for operation, result in results.items():
                assert isinstance(result, RuntimeError), (operation, result)
                assert re.search(behavior.expected_error, str(result)), (operation, result)

        vars(server).update(healthy_attributes)
        assert run_operations(corpus_directory, server.settings) == EXPECTED_RESULTS
        assert max(count_tokens(request["messages"]) for request in server.requests) > 4096
