import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from corpuscle import Corpus
from corpuscle.agent.tracing import get_exporting_provider
from tests.support.chat import ScriptedModel, make_action_reply, make_tool_call


@pytest.fixture
def collector():
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            spans.extend(span for r in request.resource_spans for scope in r.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


@pytest.mark.parametrize("with_content", [False, True])
def test_question_produces_one_trace_with_nested_spans(deal_room, collector, with_content):
    url, spans = collector
    model = ScriptedModel(
        make_action_reply(make_tool_call("explore", question="Which zebra?")), *[{"not_found": "None."}] * 2
    )
    result = (
        Corpus(deal_room.store.uri, otlp_endpoint=url, trace_content=with_content).view().ask("Zebra?", model=model)
    )
    get_exporting_provider(url).shutdown()
    by_id = {span.span_id: span for span in spans}

    def get_depth(span):
        return 1 + get_depth(by_id[span.parent_span_id]) if span.parent_span_id else 0

    assert {span.trace_id.hex() for span in spans} == {result.trace_id}
    child_span_names = ["chat scripted", "execute_tool search", "execute_tool tree"]
    assert {(get_depth(span), span.name) for span in spans} == {
        *((level, "invoke_agent explorer") for level in (0, 1)),
        *((level, name) for level in (1, 2) for name in child_span_names),
    }
    token_attributes = [
        a for s in spans if s.name.startswith("chat") for a in s.attributes if a.key.endswith("input_tokens")
    ]
    assert sum(a.value.int_value for a in token_attributes) == result.usage.input_tokens == 300
    assert ("zebra" in str(spans).lower()) == with_content


def test_tracing_is_disabled_by_default(deal_room, monkeypatch):
    for name in ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
        monkeypatch.delenv(name, raising=False)
    assert deal_room.view().ask("Zebra?", model=ScriptedModel({"not_found": "None."})).trace_id is None
