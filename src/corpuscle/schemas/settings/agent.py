"""Settings of the explorer and its chat model."""

from typing import Any

from pydantic import BaseModel, Field, SecretStr


class AgentSettings(BaseModel):
    """Explorer and chat model settings."""

    llm_url: str | None = Field(
        None,
        description="The URL of an OpenAI-compatible model server. If unset, a small model runs in the process. Flag: "
        "`--llm-url`.",
    )
    llm_model: str | None = Field(
        None,
        description="The model to request. If unset, the server's only model. Without `llm_url`, the model to run in "
        "the process, by default `HuggingFaceTB/SmolLM2-1.7B-Instruct`. Flag: `--llm-model`.",
    )
    llm_api_key: SecretStr | None = Field(None, description="The API key of the model server.")
    llm_small: bool | None = Field(
        None,
        description="Whether code, instead of the model, chooses what to search and read. If unset, the model's size "
        "decides. Flags: `--llm-small`, `--llm-large`.",
    )
    llm_window_tokens: int | None = Field(
        None,
        ge=2048,
        description="The context window of the server's model. If unset, the size that the server reports, or 32,768.",
    )
    llm_options: dict[str, Any] = Field(
        {},
        description='Fields to add to each request, such as `{"chat_template_kwargs": {"enable_thinking": false}}`. A '
        "null value removes a field.",
    )
    llm_timeout_seconds: float = Field(
        40, gt=0, le=86_400, description="How long a model server may show no activity before a call fails."
    )
    vllm: str | None = Field(None, description="The model that `serve` hosts with vLLM. Flag: `--vllm`.")
    vllm_options: dict[str, Any] = Field(
        {}, description="The configuration of the hosted model: any field of Ray's `LLMConfig`."
    )
    max_steps: int = Field(
        12, gt=1, description="The maximum number of explorer turns per question. Flag: `--max-steps`."
    )
    max_question_tokens: int = Field(
        400_000,
        gt=0,
        description="The token budget of one question: input and output, over all calls. Flag: `ask --max-tokens`.",
    )
    max_question_seconds: float = Field(
        600,
        gt=0,
        le=86_400,
        description="The time budget of one question, not counting the time to load a model. Flag: `--max-seconds`.",
    )
    otlp_endpoint: str | None = Field(
        None, description="Where to send OpenTelemetry traces, such as `http://127.0.0.1:4318`."
    )
    trace_content: bool = Field(
        False, description="Include questions, call arguments and error messages in trace spans."
    )
