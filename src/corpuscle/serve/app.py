"""The Ray Serve application: the API deployment and the shard deployments that execute its searches."""

import os
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from corpuscle.corpus.corpus import Corpus
from corpuscle.ray_jobs.log_forwarding import LogTarget, forward_logs
from corpuscle.ray_jobs.warm_executor import WarmRayExecutor
from corpuscle.schemas.settings import Settings
from corpuscle.serve.api import build_api
from corpuscle.serve.ray_internals import get_unchecked_handle
from corpuscle.serve.routes.chat_completions import get_max_chat_requests
from corpuscle.serve.shards import RemoteShards, ShardReplica
from corpuscle.serve.vllm import build_engine_deployment, register_hosted_model

LOGGING_CONFIG: Any = {"log_level": "WARNING", "enable_access_log": False}


def build_application(settings: Settings, log_target: LogTarget | None = None) -> serve.Application:
    """Build the application. Without a `log_target`, replicas log only to Ray's log files."""
    options: dict[str, Any] = {
        # Higher than the API's own limit, so that the API rejects excess requests, with an error message.
        "max_ongoing_requests": 4 * settings.max_requests
        + 16
        + (get_max_chat_requests(settings) if settings.vllm else 0),
        "max_queued_requests": 4 * settings.max_requests,
        "ray_actor_options": {"num_cpus": 0},  # an ingest on the same cluster must not starve it
        "logging_config": LOGGING_CONFIG,
    }
    shard_names = [f"shard-{number}" for number in range(settings.shards)]
    has_thread_limit = "OMP_NUM_THREADS" in os.environ

    def build_replica_api() -> FastAPI:
        forward_logs(log_target)
        if not has_thread_limit:  # Ray sets it to 1, which would limit an in-process chat model to one core
            os.environ.pop("OMP_NUM_THREADS", None)
        handles = [get_unchecked_handle(name) for name in shard_names]
        return build_api(
            settings, RemoteShards(handles, settings.shard_seconds) if handles else None, WarmRayExecutor()
        )

    @serve.deployment(name="api", **options)
    @serve.ingress(build_replica_api)
    class Api:
        def __init__(self, llm: DeploymentHandle[Any] | None, *shards: DeploymentHandle[Any]) -> None:
            """Accept the `shards` handles, because binding them adds their deployments to the application."""
            register_hosted_model(settings, llm)

    shards = [serve.deployment(name=name, **options)(ShardReplica).bind(settings, log_target) for name in shard_names]
    return Api.bind(build_engine_deployment(settings), *shards)  # type: ignore[attr-defined,no-any-return]


def build(arguments: dict[str, Any]) -> serve.Application:
    """Build the application for `serve run` or a RayService. `arguments` contains settings."""
    return build_application(
        Corpus(arguments.get("corpus"), **{k: v for k, v in arguments.items() if k != "corpus"}).settings
    )
