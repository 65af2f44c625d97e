"""Scripted chat models, in process and behind an OpenAI-compatible server."""

import json
import threading
from contextlib import contextmanager
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from corpuscle.models.chat.protocol import Reply


def make_action_reply(*calls, reason="to see"):
    return {"reason": reason, "actions": list(calls)}


def make_read_call(path, **arguments):
    return {"tool": "read", "path": path, **arguments}


def make_tool_call(tool, **arguments):
    return {"tool": tool, **arguments}


def make_answer_reply(text, *quotes, path="d1"):
    return {"answer": text, "citations": [{"path": path, "quote": quote} for quote in quotes]}


class ScriptedModel:
    name = "scripted"
    window_tokens = 100_000
    small = False
    cache_key = "scripted"

    def __init__(self, *replies):
        self.replies = list(replies)
        self.calls = []

    def complete(self, messages, schema, max_tokens, *, reasoning=False):
        self.calls.append((deepcopy(messages), schema))
        reply = self.replies.pop(0)
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, Reply):
            return reply
        return Reply(reply if isinstance(reply, str) else json.dumps(reply), 100, 10)


class RespondingModel(ScriptedModel):
    """Replies with `respond(messages)`, for calls whose order is not fixed."""

    def __init__(self, respond):
        super().__init__()
        self.respond = respond

    def complete(self, messages, schema, max_tokens, *, reasoning=False):
        self.calls.append((deepcopy(messages), schema))
        return Reply(json.dumps(self.respond(messages)), sum(len(m["content"]) for m in messages) // 4, 10)


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


@contextmanager
def run_chat_server(respond):
    """Yield the server's URL. `respond(request)` returns a reply, a (status, body) error, or None to disconnect."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_json(200, {"data": [{"id": "served", "max_model_len": 32768}]})

        def do_POST(self):
            reply = respond(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            if reply is None:
                return None
            if isinstance(reply, tuple):
                return self.send_json(*reply)
            choice = {"message": {"content": json.dumps(reply)}, "finish_reason": "stop"}
            return self.send_json(200, {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 10}})

        def send_json(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def answer_price_question(request):
    """Answer the question about examples/: read the amendment, then quote it."""
    if len(request["messages"]) == 2:
        return make_action_reply(make_read_call("/examples/agreements/amendment-1.pdf"))
    return make_answer_reply("It is $17,650,000.", "The purchase price is reduced to $17,650,000.")
