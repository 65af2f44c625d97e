"""Opens the chat model that the settings select."""

import json
import logging
import threading

from corpuscle.models.chat.hosted_model import apply_hosted_model
from corpuscle.models.chat.protocol import ChatModel
from corpuscle.schemas.errors import UnavailableError
from corpuscle.schemas.settings import Settings

_logger = logging.getLogger(__name__)

DEFAULT_LOCAL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def _get_registry_key(settings: Settings) -> str:
    model_settings = {name: value for name, value in settings if name.startswith(("llm_", "vllm"))}
    return json.dumps(model_settings, default=lambda secret: secret.get_secret_value())


class ChatModelRegistry:
    """Keeps one chat model per configuration, so that weights are loaded once and connections are reused."""

    def __init__(self) -> None:
        self._loaded_models: dict[str, ChatModel] = {}
        self._registered_models: dict[str, ChatModel] = {}
        self._load_lock = threading.Lock()

    def get_model(self, settings: Settings) -> ChatModel:
        """Return the model that `settings` select, loading it on first use."""
        if model := self._registered_models.get(_get_registry_key(settings)):
            return model
        settings = apply_hosted_model(settings)
        key = _get_registry_key(settings)
        with self._load_lock:
            if key not in self._loaded_models:
                _logger.info("opening the chat model %s", "on a server" if settings.llm_url else "in this process")
                self._loaded_models[key] = _load_model(settings)
            return self._loaded_models[key]

    def register_model(self, settings: Settings, model: ChatModel) -> None:
        """Make `get_model` return `model` for `settings`."""
        self._registered_models[_get_registry_key(settings)] = model


DEFAULT_REGISTRY = ChatModelRegistry()


def open_chat_model(settings: Settings) -> ChatModel:
    """Return this process's model for `settings`. Threads may share it."""
    return DEFAULT_REGISTRY.get_model(settings)


def is_served(settings: Settings) -> bool:
    """Return whether a server runs the model. An in-process model uses every core for one request."""
    return bool(settings.vllm or apply_hosted_model(settings).llm_url)


def _load_model(settings: Settings) -> ChatModel:
    if settings.llm_url:
        from corpuscle.models.chat.server_model import ServerChatModel

        return ServerChatModel(settings)
    if settings.vllm:
        raise UnavailableError(
            f"nothing on this machine hosts {settings.vllm}; start `corpuscle serve`, or set --llm-url to its URL"
        )
    from corpuscle.models.chat.local_model import LocalChatModel

    return LocalChatModel(settings.llm_model or DEFAULT_LOCAL_MODEL, settings.llm_small)
