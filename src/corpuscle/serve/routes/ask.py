"""Serves `ask` as a JSON response, as server-sent events and over a WebSocket. A disconnect stops the question."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing, suppress
from typing import Annotated

from fastapi import APIRouter, Header, HTTPException, Request, Response, WebSocket, WebSocketDisconnect
from pydantic import Field, ValidationError
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.types import Receive, Scope, Send

from corpuscle.agent.results import Answer
from corpuscle.schemas import settings
from corpuscle.schemas.errors import BadRequestError
from corpuscle.serve.answer_streams import AnswerEvents, QuestionRunner
from corpuscle.serve.auth.authenticator import AuthenticatedCaller, Authenticator
from corpuscle.serve.error_responses import describe_error
from corpuscle.serve.operations import AskRequest

_logger = logging.getLogger(__name__)

_QUESTION_TIMEOUT_SECONDS = 10
_EVENT_STREAM = "text/event-stream"


class HttpAskRequest(AskRequest):
    stream: bool = Field(False, description="Send each step as a server-sent event, then the answer.")


class WebSocketAskRequest(AskRequest):
    token: str | None = None  # a browser cannot set a WebSocket's headers


async def run_until_disconnect[T](receive: Receive, awaitable: Awaitable[T]) -> T | None:
    """Return the result of `awaitable`, or cancel it and return None if the client disconnects first."""

    async def wait_for_disconnect() -> None:
        while not (await receive())["type"].endswith(".disconnect"):
            pass

    task = asyncio.ensure_future(awaitable)
    disconnect_task = asyncio.create_task(wait_for_disconnect())
    try:
        await asyncio.wait([task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        return task.result() if task.done() else None
    finally:
        task.cancel()
        disconnect_task.cancel()


async def _serialize_events(events: AnswerEvents, is_admin: bool) -> AsyncGenerator[tuple[str, str] | None]:
    """Yield each event's name and JSON, or None for a keep-alive."""
    async with aclosing(events):
        try:
            async for event in events:
                yield ("answer" if isinstance(event, Answer) else "step", event.model_dump_json()) if event else None
        except Exception as error:
            yield "error", json.dumps({"error": describe_error(error, is_admin)[1]})


async def _encode_events(events: AnswerEvents, is_admin: bool) -> AsyncGenerator[ServerSentEvent]:
    async with aclosing(_serialize_events(events, is_admin)) as messages:
        async for message in messages:
            if message:
                name, data = message
                yield ServerSentEvent(data, event=name, sep="\n")
            else:  # a comment keeps proxies from closing an idle connection
                yield ServerSentEvent(comment="thinking", sep="\n")


class _EventStream(EventSourceResponse):
    def __init__(self, events: AnswerEvents, is_admin: bool) -> None:
        super().__init__(_encode_events(events, is_admin), ping=0)  # `events` includes keep-alives

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(OSError):  # `send` raises it after the client disconnects
            await super().__call__(scope, receive, send)


def build_ask_router(question_runner: QuestionRunner, authenticator: Authenticator) -> APIRouter:
    """Return the router for the HTTP and WebSocket `/ask` routes."""
    router = APIRouter()

    @router.post("/ask", response_model=Answer, responses={200: {"content": {_EVENT_STREAM: {}}}}, name="ask")
    async def ask_over_http(
        body: HttpAskRequest,
        caller: AuthenticatedCaller,
        request: Request,
        accept: Annotated[str, Header(include_in_schema=False)] = "",
    ) -> Response:
        """Explore the corpus and answer, with checked citations."""
        events = await question_runner.open_stream(caller, body)
        if body.stream or _EVENT_STREAM in accept:
            return _EventStream(events, caller.is_admin)

        async def wait_for_answer() -> Response:
            *_, answer = [event async for event in events if event]
            return Response(answer.model_dump_json(), media_type="application/json")

        return await run_until_disconnect(request.receive, wait_for_answer()) or Response(status_code=499)

    async def receive_question(socket: WebSocket) -> tuple[AnswerEvents, bool]:
        try:
            message = await asyncio.wait_for(socket.receive(), _QUESTION_TIMEOUT_SECONDS)
            if message["type"] == "websocket.disconnect":
                raise WebSocketDisconnect
            body = WebSocketAskRequest.model_validate_json(message.get("text") or message.get("bytes") or "")
        except TimeoutError as error:
            raise HTTPException(408, f"send the question within {_QUESTION_TIMEOUT_SECONDS} seconds") from error
        except ValidationError as error:  # not chained, because it can quote the token
            raise BadRequestError(f"invalid question: {settings.format_validation_error(error)}") from None
        caller = await authenticator.authenticate_request(
            f"Bearer {body.token}" if body.token else socket.headers.get("authorization", "")
        )
        return await question_runner.open_stream(caller, body), caller.is_admin

    async def send_events(socket: WebSocket, events: AnswerEvents, is_admin: bool) -> bool:
        async with aclosing(events):
            async for message in _serialize_events(events, is_admin):
                if message:
                    await socket.send_text(f'{{"event":"{message[0]}","data":{message[1]}}}')
        return True

    @router.websocket("/ask")
    async def ask_over_websocket(socket: WebSocket) -> None:
        await socket.accept()
        with suppress(WebSocketDisconnect):
            try:
                events, is_admin = await receive_question(socket)
            except WebSocketDisconnect:
                raise
            except Exception as error:
                status, error_message = describe_error(error, False)
                _logger.debug("rejected a WebSocket question with status %d", status)
                await socket.send_json({"event": "error", "data": {"error": error_message, "status": status}})
                await socket.close(1008)
            else:
                if await run_until_disconnect(socket.receive, send_events(socket, events, is_admin)):
                    await socket.close()

    return router
