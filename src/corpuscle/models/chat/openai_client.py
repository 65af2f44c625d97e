"""OpenAI's chat protocol, with its retries and error handling, independent of the transport."""

import json
import logging
import math
import random
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from corpuscle.models.chat import ollama
from corpuscle.models.chat.dialect import Dialect, ReplyFormat
from corpuscle.models.chat.endpoint import TIMED_OUT, UNREACHABLE, ServerResponse
from corpuscle.models.chat.liveness import REQUEST_TIMEOUT_SECONDS, RequestProgress, ServerWatchdog, build_timeout_error
from corpuscle.models.chat.protocol import (
    Message,
    ModelServerError,
    Reply,
    WindowExceededError,
    check_deadline,
    compute_cache_key,
    deadline,
    estimate_tokens,
    is_small_model,
    output_token_budget,
)
from corpuscle.models.chat.reply_text import is_json_prefix, strip_reasoning
from corpuscle.models.chat.streaming import Completion
from corpuscle.models.chat.strict_schema import restore_reply
from corpuscle.schemas.settings import Settings
from corpuscle.utils.retries import call_with_retries

_logger = logging.getLogger(__name__)

ASSUMED_WINDOW_TOKENS = 32_768
_FIRST_REASONING_TOKENS = 8192
_MAX_REASONING_TOKENS = 32_768
_MAX_ATTEMPTS = 7
_INITIAL_RETRY_DELAY_SECONDS = 0.25
_MAX_RETRY_DELAY_SECONDS = 60
_RETRYABLE_STATUS_CODES = {UNREACHABLE, 408, 429, 500, 502, 503, 504, 520, 522, 524, 529}
# vLLM returns 200 with a partial reply for requests that it aborts when it pauses or shuts down.
_ABORTED = re.compile(r'"finish_reason": ?"(?:abort|error)"')
_OVERFLOW = re.compile(
    r"input_tokens|context.(?:length|size|window)|max_model_len|(?:prompt|input) is too long|maximum model len"
    r"|input token count|input tokens exceed|exceeds the maximum allowed length|request too large",
    re.IGNORECASE,
)
_OUTPUT_LIMIT = re.compile(r"max_?(?:completion_|output_?)?tokens.*(?:too large|at most|maximum|less than|range)", re.I)
_OUTPUT_EXHAUSTED = "output limit was reached"  # a 400 of OpenAI's, when reasoning uses all of max_completion_tokens
_NO_QUOTA = re.compile(r"insufficient_quota|credit balance|billing_hard_limit")
_CONTENT_FILTER = re.compile(r"content_filter|content_policy_violation|ResponsibleAIPolicyViolation|invalid_prompt")
_RETRY_DELAY = re.compile(r'"retryDelay": ?"([\d.]+)s"')  # Gemini sends no Retry-After header
_TRUNCATION_REASONS = ("length", "max_tokens", "repetition", "model_length")


class _RetryableResponseError(Exception):
    """Its message omits the response body, which can quote the prompt, because it is logged."""

    def __init__(self, response: ServerResponse) -> None:
        super().__init__("no response" if response.status == UNREACHABLE else f"status {response.status}")
        self.response = response


class OpenAiChatModel(ABC):
    """OpenAI's chat protocol, with its retries, independent of the transport."""

    def __init__(
        self, settings: Settings, name: str, window_tokens: int | None, description: str, engine: str | None
    ) -> None:
        """`engine` is one of _ENGINES, which accept any schema and a reasoning switch, or None for other servers."""
        self.name = name
        self._known_window_tokens = settings.llm_window_tokens or window_tokens
        self.window_tokens = self._known_window_tokens or ASSUMED_WINDOW_TOKENS
        self.small = is_small_model(name, self.window_tokens) if settings.llm_small is None else settings.llm_small
        self._options = settings.llm_options
        self._timeout_seconds = settings.llm_timeout_seconds
        self._description = description
        self._engine = engine
        self._watchdog = ServerWatchdog(description, self._timeout_seconds, self._probe_server)
        self._dialect = Dialect(ReplyFormat.SCHEMA if engine or self.small else ReplyFormat.STRICT_SCHEMA)
        # By the first property name, so that one rejected schema does not weaken the constraint on the others.
        self._reply_formats: dict[str, ReplyFormat] = {}
        # By the `reasoning` argument. Zero until the model is seen to reason, as rate limits count max_tokens.
        self._reasoning_tokens = {False: 0, True: 0}
        self.cache_key = compute_cache_key(
            model=name,
            endpoint=description,
            options=self._options,
            engine_options=settings.vllm_options,
            window=self.window_tokens,
            small=self.small,
        )

    @abstractmethod
    def post_request(
        self, request: dict[str, Any], timeout_seconds: float, progress: RequestProgress | None = None
    ) -> ServerResponse:
        """Send one chat request, and return the response in its non-streamed form."""

    def complete(
        self, messages: Sequence[Message], schema: dict[str, Any], max_tokens: int, *, reasoning: bool = False
    ) -> Reply:
        """Return the final reply. A call that reasoning exhausts is repeated with a larger allowance."""
        allowance = self._reasoning_tokens[reasoning]
        max_allowance = _MAX_REASONING_TOKENS
        if self._known_window_tokens:  # the estimate is usually a third too high
            max_allowance = min(max_allowance, self.window_tokens - estimate_tokens(messages) * 4 // 5 - max_tokens)
        if self._options.keys() & {"max_tokens", "max_completion_tokens"}:
            max_allowance = 0
        input_tokens = 0
        output_tokens = 0
        while True:
            max_allowance = int(min(max_allowance, output_token_budget.get() - output_tokens - max_tokens))
            allowance = max(0, min(allowance, max_allowance))
            try:
                completion, text = self._request_completion(messages, schema, max_tokens + allowance, reasoning)
            except WindowExceededError:
                if not allowance:
                    raise
                _logger.debug("a reasoning allowance of %d tokens exceeds the context window; reducing it", allowance)
                max_allowance = allowance // 2 if allowance > max_tokens else 0
                continue
            usage = _count_tokens(messages, completion)
            input_tokens += usage[0]
            output_tokens += usage[1]
            is_truncated = completion.finish_reason in _TRUNCATION_REASONS
            if is_truncated and not is_json_prefix(
                text
            ):  # reasoning with no markers, or with its opening marker in the prompt
                text = ""
            # No tokenizer averages under one byte per token, so a shorter cut reply follows hidden reasoning.
            is_exhausted = is_truncated and (
                len(text.encode(errors="replace")) < max_tokens or _has_reasoning(completion)
            )
            if is_exhausted or _has_reasoning(completion):
                known_allowance = self._reasoning_tokens[reasoning]
                self._reasoning_tokens[reasoning] = max(known_allowance, allowance, _FIRST_REASONING_TOKENS)
            if not is_exhausted or output_tokens + max_tokens + allowance >= output_token_budget.get():
                return Reply(text, input_tokens, output_tokens, is_truncated)
            if allowance < max_allowance and usage[1] - len(text) // 4 > allowance // 2:
                allowance = max(4 * allowance, _FIRST_REASONING_TOKENS)
                _logger.debug("reasoning exhausted max_tokens; retrying with an allowance of %d tokens", allowance)
            elif reasoning and not text and self._engine:
                _logger.debug("reasoning exhausted the largest allowance; retrying without reasoning")
                reasoning = False
            else:
                return Reply(text, input_tokens, output_tokens, is_truncated)

    def _request_completion(
        self, messages: Sequence[Message], schema: dict[str, Any], max_tokens: int, reasoning: bool
    ) -> tuple[Completion, str]:
        """Return the completion and its text without reasoning. Adapt the request to what the server rejects."""
        self._check_prompt_length(messages, None)
        schema_key = next(iter(schema.get("anyOf", [schema])[0].get("properties", {})), "")
        default_format = self._dialect.reply_format
        dialect = replace(self._dialect, reply_format=self._reply_formats.get(schema_key, default_format))
        build_request = partial(
            self._build_request, messages=messages, schema=schema, max_tokens=max_tokens, reasoning=reasoning
        )
        response, dialect = _post_adaptively(self._post_with_retries, build_request, dialect)
        if _OUTPUT_EXHAUSTED in response.text and response.status == 400:
            return Completion(finish_reason="length", usage={"completion_tokens": max_tokens}), ""
        if _is_overflow(response):
            raise WindowExceededError(f"the conversation outgrew the window of {self.name}")
        if response.status != 200:
            raise build_server_error(self._description, response)
        self._dialect = replace(dialect, reply_format=default_format)
        self._reply_formats[schema_key] = dialect.reply_format
        completion = self._parse_completion(response)
        if completion.system_fingerprint == "fp_ollama" and self._engine is None:
            self._engine = "ollama"
            self.window_tokens = self._known_window_tokens or ollama.DEFAULT_WINDOW_TOKENS
        self._check_prompt_length(messages, completion.usage.get("prompt_tokens"))
        text = strip_reasoning(completion.content)
        if dialect.reply_format == ReplyFormat.STRICT_SCHEMA and completion.finish_reason not in _TRUNCATION_REASONS:
            text = restore_reply(text)
        return completion, text

    def _build_request(
        self, dialect: Dialect, messages: Sequence[Message], schema: dict[str, Any], max_tokens: int, reasoning: bool
    ) -> dict[str, Any]:
        optional: dict[str, Any] = {"store": False, "stream": True, "stream_options": {"include_usage": True}}
        is_reasoning = bool(self._reasoning_tokens[reasoning])
        if not (reasoning and is_reasoning):  # greedy decoding makes long reasoning loop
            optional["temperature"] = 0
        if self._engine:
            optional["chat_template_kwargs"] = {"enable_thinking": reasoning}
        elif is_reasoning and not reasoning:
            optional["reasoning_effort"] = "low"
        if self._engine == "llamacpp":
            optional["return_progress"] = True
        request = {"model": self.name, **dialect.build_request(messages, schema, max_tokens, optional)}
        if self._options.keys() & {"max_tokens", "max_completion_tokens"}:
            del request[dialect.token_parameter]
        for key, value in self._options.items():
            should_merge = key == "chat_template_kwargs" and isinstance(value, dict)
            request[key] = request.get(key, {}) | value if should_merge else value
        if not request.get("stream"):
            request.pop("stream_options", None)
        return {key: value for key, value in request.items() if value is not None}

    def _parse_completion(self, response: ServerResponse) -> Completion:
        completion = Completion()
        try:
            body = json.loads(response.text)
            completion.add_chunk(body | {"choices": [body["choices"][0]]})
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise build_server_error(self._description, response) from error
        if completion.refusal or str(completion.finish_reason).startswith(("content_filter", "refusal")):
            reason = " ".join(completion.refusal.split())[:200] or completion.finish_reason
            raise ModelServerError(f"{self._description} refused to reply ({reason}); use another model or filter")
        return completion

    def _check_prompt_length(self, messages: Sequence[Message], prompt_tokens: int | None) -> None:
        """Raise if the server would truncate `messages` silently, or reported `prompt_tokens` that show it has."""
        estimate = estimate_tokens(messages)
        is_prompt_truncated = self._engine == "ollama" and estimate > self.window_tokens
        if prompt_tokens and prompt_tokens > 2000:
            is_context_length = abs(prompt_tokens - 2 ** round(math.log2(prompt_tokens))) <= 4
            is_prompt_truncated |= is_context_length and (self._engine == "ollama" or estimate > 1.4 * prompt_tokens)
        if is_prompt_truncated:
            raise WindowExceededError(f"the conversation outgrew the window of {self.name}, whose server truncates it")

    def _post_with_retries(self, request: dict[str, Any]) -> ServerResponse:
        check_deadline()
        first_attempt_time = time.monotonic()

        def send_request() -> ServerResponse:
            send = partial(self.post_request, request, max(REQUEST_TIMEOUT_SECONDS, self._timeout_seconds) + 1)
            response = self._watchdog.run_request(send, first_attempt_time)
            if _ABORTED.search(response.text):
                response = ServerResponse(503, "the server aborted the request")
            if response.status == 200:
                self._watchdog.record_activity()
            if (
                response.status in _RETRYABLE_STATUS_CODES
                and not _NO_QUOTA.search(response.text)
                and not _is_overflow(response)
            ):
                raise _RetryableResponseError(response)
            return response

        def get_delay(error: BaseException, attempt: int) -> float | None:
            nonlocal first_attempt_time
            if not isinstance(error, _RetryableResponseError):
                return None
            # Jitter keeps hundreds of threads that were throttled together from retrying together.
            delay = min(
                _get_retry_delay(error.response, attempt - 1) * random.uniform(1, 1.5), _MAX_RETRY_DELAY_SECONDS
            )
            next_attempt_time = time.monotonic() + delay
            if error.response.status == 429:  # a server that limits the rate is alive
                first_attempt_time = next_attempt_time
            is_overdue = (
                next_attempt_time > deadline.get() or next_attempt_time > first_attempt_time + self._timeout_seconds
            )
            return None if is_overdue else delay

        try:
            return call_with_retries(send_request, name="a chat request", attempts=_MAX_ATTEMPTS, get_delay=get_delay)
        except _RetryableResponseError as error:
            return error.response

    def _probe_server(self, prefilling: bool) -> bool:
        """Check that the server completes a minimal request. A hung engine's HTTP routes may still respond."""
        dialect = replace(self._dialect, reply_format=ReplyFormat.PROMPT_ONLY)
        messages = [Message(role="user", content="Are you there?")]
        build_request = partial(self._build_request, messages=messages, schema={}, max_tokens=16, reasoning=False)
        response, _ = _post_adaptively(
            partial(self.post_request, timeout_seconds=self._timeout_seconds), build_request, dialect
        )
        return response.status in (200, 429) or _OUTPUT_EXHAUSTED in response.text


def _post_adaptively(
    post: Callable[[dict[str, Any]], ServerResponse],
    build_request: Callable[[Dialect], dict[str, Any]],
    dialect: Dialect,
) -> tuple[ServerResponse, Dialect]:
    """Repeat a request while the server rejects a parameter that can be replaced. Return the last dialect too."""
    while True:
        request = build_request(dialect)
        response = post(request)
        is_rejected = response.status in (400, 422) or (response.status == 500 and "grammar" in response.text)
        if not is_rejected or _is_overflow(response) or _CONTENT_FILTER.search(response.text):
            return response, dialect
        if not (adapted_dialect := dialect.adapt_to_error(request, response.text)):
            return response, dialect
        _logger.debug("the server rejected a request parameter; retrying with %s", adapted_dialect)
        dialect = adapted_dialect


def _is_overflow(response: ServerResponse) -> bool:
    if response.status == 429:  # one request above the limit of tokens per minute can never succeed
        return "Request too large" in response.text
    is_too_long = bool(_OVERFLOW.search(response.text) or _OUTPUT_LIMIT.search(response.text))
    return response.status == 413 or (response.status in (400, 422, 500) and is_too_long)


def _get_retry_delay(response: ServerResponse, attempt: int) -> float:
    body_match = _RETRY_DELAY.search(response.text)
    requested_delay = response.retry_after or (body_match[1] if body_match else "")
    return (
        float(requested_delay)
        if re.fullmatch(r"\d+(\.\d+)?", requested_delay)
        else _INITIAL_RETRY_DELAY_SECONDS * 2.0**attempt
    )


def _has_reasoning(completion: Completion) -> bool:
    usage = completion.usage
    hidden_tokens = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    visible_tokens = (usage.get("prompt_tokens") or 0) + (usage.get("completion_tokens") or 0)
    is_inline = strip_reasoning(completion.content) != completion.content
    return bool(completion.reasoning or hidden_tokens or is_inline or (usage.get("total_tokens") or 0) > visible_tokens)


def _count_tokens(messages: Sequence[Message], completion: Completion) -> tuple[int, int]:
    """Return the input and output tokens, estimated if the server reports none, so that budgets still apply."""
    usage = completion.usage
    input_tokens = usage.get("prompt_tokens") or estimate_tokens(messages)
    output_tokens = usage.get("completion_tokens") or len(completion.content + completion.reasoning) // 3
    # Gemini counts reasoning only in total_tokens.
    return input_tokens, max(output_tokens, (usage.get("total_tokens") or 0) - input_tokens)


def build_server_error(description: str, response: ServerResponse) -> ModelServerError:
    """Return the error for a failed `response`, with its cause and remedy."""
    detail = " ".join(response.text.split())[:200]
    if response.status == UNREACHABLE:
        return ModelServerError(f"cannot reach {description} ({detail}); start it, or check --llm-url")
    if response.status == TIMED_OUT:
        return build_timeout_error(description, REQUEST_TIMEOUT_SECONDS)
    if response.status == 401 or re.search(r"API_KEY_INVALID|API key not valid|valid API key", response.text):
        return ModelServerError(f"{description} refused the key; set CORPUSCLE_LLM_API_KEY")
    remedy = "check --llm-url and --llm-model"
    if response.status == 402 or _NO_QUOTA.search(response.text):
        remedy = "the account's quota is exhausted, so check its billing"
    elif response.status == 429:
        remedy = "lower --concurrency, or raise the account's rate limit"
    elif _CONTENT_FILTER.search(response.text):
        remedy = "its content filter blocked the prompt, so use another model or filter"
    elif response.status >= 500:
        remedy = "check its log, and try again"
    return ModelServerError(f"{description} answered {response.status} {detail}; {remedy}")
