"""Runs each question in a thread and streams its steps, followed by its answer."""

import asyncio
import logging
import threading
from collections import Counter
from collections.abc import AsyncGenerator

from starlette.concurrency import run_in_threadpool

from corpuscle.access import audit_log
from corpuscle.access.audit_spool import SpoolLocation
from corpuscle.agent.results import Answer, Step
from corpuscle.corpus.view import View
from corpuscle.schemas.errors import CorpuscleError
from corpuscle.serve.auth.authenticator import Caller, build_rate_limit_error
from corpuscle.serve.operations import AskRequest

_logger = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 15

AnswerEvents = AsyncGenerator[Step | Answer | None]  # None is a keep-alive


class _ClientDisconnectedError(CorpuscleError):
    pass


class QuestionRunner:
    """Runs questions and enforces the `questions_per_user` limit."""

    def __init__(self) -> None:
        self._running_counts = Counter[str | None]()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        with self._lock:
            return self._running_counts.total()

    def _update_running_count(self, user: str | None, delta: int) -> None:
        with self._lock:
            self._running_counts[user] += delta

    async def open_stream(self, caller: Caller, question: AskRequest) -> AnswerEvents:
        """Validate `question` and return its event stream.

        The question starts on the first iteration. Closing the stream stops it at its next step.
        """
        view = await run_in_threadpool(question.open_view, caller.corpus, caller.user)
        self._check_user_limit(view)
        return self._stream_events(view, question)

    def _check_user_limit(self, view: View) -> None:
        max_questions = view.settings.questions_per_user
        if view.access.user and self._running_counts[view.access.user] >= max_questions:
            raise build_rate_limit_error(
                f"too many running questions: questions_per_user is {max_questions}; wait for one to finish"
            )

    async def _stream_events(self, view: View, question: AskRequest) -> AnswerEvents:
        loop = asyncio.get_running_loop()
        disconnected = threading.Event()
        user = view.access.user
        events: asyncio.Queue[Step | Answer | Exception] = asyncio.Queue()

        def publish_event(event: Step | Answer | Exception) -> None:
            if not disconnected.is_set():
                loop.call_soon_threadsafe(events.put_nowait, event)

        def on_step(step: Step) -> None:
            if disconnected.is_set():
                raise _ClientDisconnectedError("the client disconnected")
            publish_event(step)

        def run_question() -> None:
            outcome: Answer | Exception
            try:
                outcome = question.answer_question(view, on_step)
            except Exception as error:
                _logger.debug("question ended with %s", type(error).__name__)
                outcome = error
            self._update_running_count(user, -1)
            publish_event(outcome)
            if isinstance(outcome, Exception):  # the view audits only answered questions
                arguments = question.model_dump(include={"question", "folder"})
                spool_location = SpoolLocation(view.settings.cache_directory, view.snapshot.purges)
                audit_log.buffer_event(view.store, user, "ask", [], {**arguments, "stopped": True}, spool_location)

        self._check_user_limit(view)
        self._update_running_count(user, 1)
        threading.Thread(target=run_question, name="question", daemon=True).start()
        try:
            while True:
                try:
                    event = await asyncio.wait_for(events.get(), _KEEP_ALIVE_SECONDS)
                except TimeoutError:
                    yield None
                    continue
                if isinstance(event, Exception):
                    raise event
                yield event
                if isinstance(event, Answer):
                    return
        finally:
            disconnected.set()
