# docker build -f infra/Dockerfile -t corpuscle .
# docker build -f infra/Dockerfile -t corpuscle:vllm --target vllm .
FROM python:3.14-slim-bookworm AS base

# KubeRay's probes call wget; vLLM's kernels are compiled at start.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends wget g++ \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir "uv>=0.9" \
    && useradd --create-home --uid 1000 corpuscle

ENV UV_SYSTEM_PYTHON=1 UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 \
    RAY_USAGE_STATS_ENABLED=0 PREFECT_SERVER_ANALYTICS_ENABLED=false DO_NOT_TRACK=1

# GKE mounts the NVIDIA driver here, and does not add it to the search paths.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    PATH=${PATH}:/usr/local/nvidia/bin

WORKDIR /opt/corpuscle
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src


FROM base AS vllm
# vLLM dictates its own versions of torch and Prefect, so the constraints do not apply.
RUN uv pip install ".[vllm]"
USER 1000
WORKDIR /home/corpuscle
CMD ["corpuscle", "--help"]


FROM base AS corpuscle
RUN uv pip install --constraint constraints.txt .
USER 1000
WORKDIR /home/corpuscle
# So that a new node downloads nothing before it can embed and search.
RUN corpuscle models --no-chat
CMD ["corpuscle", "--help"]
