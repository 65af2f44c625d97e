"""OpenTelemetry spans that follow its generative AI conventions. They are exported only if that is configured."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import trace

from corpuscle.schemas.settings import Settings

_EXPORT_TIMEOUT_SECONDS = 3  # an unreachable collector delays process exit by this long
_STANDARD_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


@functools.cache
def get_exporting_provider(endpoint: str | None) -> trace.TracerProvider:
    """Return the shared provider that exports to `endpoint`, or to the one in the OTEL variables if it is None."""
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    url = endpoint and f"{endpoint.rstrip('/').removesuffix('/v1/traces')}/v1/traces"
    name = os.environ.get("OTEL_SERVICE_NAME") or "corpuscle"
    provider = TracerProvider(resource=Resource.create({"service.name": name}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url, timeout=_EXPORT_TIMEOUT_SECONDS)))
    return provider


class Tracing:
    """Sends spans to the configured endpoint, or else to the globally installed tracer provider, if any."""

    def __init__(self, settings: Settings) -> None:
        has_endpoint = settings.otlp_endpoint or any(map(os.environ.get, _STANDARD_VARIABLES))
        provider = get_exporting_provider(settings.otlp_endpoint) if has_endpoint else None
        self._tracer = trace.get_tracer("corpuscle", tracer_provider=provider)
        self._with_content = settings.trace_content

    @contextmanager
    def start_span(
        self, operation: str, name: str, content: str | None = None, parent: trace.Span | None = None
    ) -> Iterator[trace.Span]:
        """Open a span for `operation`.

        `content` is a question or a call's arguments. It and exception messages may quote documents, so both are
        recorded only if `trace_content` is set.
        """
        key = {"invoke_agent": "agent.name", "execute_tool": "tool.name", "chat": "request.model"}[operation]
        attributes = {"gen_ai.operation.name": operation, f"gen_ai.{key}": name}
        if content and self._with_content:
            attributes["corpuscle.input"] = content
        with self._tracer.start_as_current_span(
            f"{operation} {name}",
            context=trace.set_span_in_context(parent) if parent else None,
            kind=trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
            attributes=attributes,
            record_exception=self._with_content,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except Exception as error:
                span.set_attribute("error.type", type(error).__name__)
                span.set_status(trace.StatusCode.ERROR)
                raise


def record_token_usage(span: trace.Span, input_tokens: int, output_tokens: int) -> None:
    """Set the token usage attributes of `span`."""
    span.set_attributes({"gen_ai.usage.input_tokens": input_tokens, "gen_ai.usage.output_tokens": output_tokens})
