# One machine: MinIO holds the corpus, Prefect refreshes it nightly, and the service answers on port 8000.
#
#   export DOCUMENTS=/path/to/documents MINIO_PASSWORD=... CORPUSCLE_TOKEN=...
#   export CORPUSCLE_LLM_URL=http://host.docker.internal:8001/v1
#   docker compose -f infra/compose.yaml up
name: corpuscle

x-corpuscle: &corpuscle
  image: corpuscle
  pull_policy: never
  init: true
  extra_hosts:
    - host.docker.internal:host-gateway  # for a model server on this machine
  shm_size: 4gb  # Ray's object store
  environment:
    AWS_ENDPOINT_URL: http://minio:9000
    AWS_ACCESS_KEY_ID: corpuscle
    AWS_SECRET_ACCESS_KEY: ${MINIO_PASSWORD:?choose one of 8 characters or more}
    AWS_DEFAULT_REGION: us-east-1
    CORPUSCLE_CORPUS: s3://corpuscle/corpus
    CORPUSCLE_TOKEN: ${CORPUSCLE_TOKEN:?choose the token of the service}
    # Passed on from the shell or .env, where set.
    CORPUSCLE_LLM_URL:
    CORPUSCLE_LLM_MODEL:
    CORPUSCLE_LLM_API_KEY:
    CORPUSCLE_LLM_SMALL:
    CORPUSCLE_LLM_WINDOW_TOKENS:
    CORPUSCLE_LLM_OPTIONS:
    CORPUSCLE_LLM_TIMEOUT_SECONDS:
    PREFECT_API_URL: http://prefect:4200/api
    PREFECT_API_AUTH_STRING: admin:${CORPUSCLE_TOKEN}
  volumes:
    - ${DOCUMENTS:-../examples}:/documents:ro
    - ./prefect.yaml:/etc/corpuscle/prefect.yaml:ro

services:
  minio:
    # Silo is the maintained fork of MinIO, with the same data format. MINIO_IMAGE may name an image of either.
    image: ${MINIO_IMAGE:-docker.io/pgsty/silo:RELEASE.2026-11-12T00-00-00Z}
    entrypoint: [sh, -c]
    command:
      - mkdir -p /data/corpuscle && exec "$$(command -v silo || command -v minio)" server /data --address :9000
    environment:
      MINIO_ROOT_USER: corpuscle
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD:?choose one of 8 characters or more}
      MINIO_UPDATE: "off"
      MINIO_BROWSER: "off"
    volumes:
      - minio:/data
    restart: unless-stopped

  prefect:
    <<: *corpuscle
    build:  # only here: concurrent builds of one tag fail with "image already exists"
      context: ..
      dockerfile: infra/Dockerfile
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    environment:
      # Whoever can call Prefect can have the worker run any code, with the corpus's credentials.
      PREFECT_SERVER_API_AUTH_STRING: admin:${CORPUSCLE_TOKEN}
      PREFECT_HOME: /home/corpuscle/prefect
      PREFECT_UI_API_URL: http://127.0.0.1:4200/api
    volumes:
      - prefect:/home/corpuscle
    ports:
      - 127.0.0.1:4200:4200
    restart: unless-stopped

  # Makes the corpus and the schedules. It changes nothing when they are already there.
  setup:
    <<: *corpuscle
    entrypoint: [sh, -ec]
    command:
      - |
        wget -q -O /dev/null --retry-connrefused --retry-on-http-error=503 "$$AWS_ENDPOINT_URL/minio/health/cluster"
        wget -q -O /dev/null --retry-connrefused "$$PREFECT_API_URL/health"
        prefect work-pool create corpuscle --type process --overwrite
        prefect --no-prompt deploy --all --prefect-file /etc/corpuscle/prefect.yaml
        corpuscle status || corpuscle ingest /documents
    depends_on: [minio, prefect]

  worker:
    <<: *corpuscle
    command: [prefect, worker, start, --pool, corpuscle]
    depends_on:
      setup:
        condition: service_completed_successfully
    restart: unless-stopped

  serve:
    <<: *corpuscle
    command: [corpuscle, serve, --host, 0.0.0.0, --port, "8000"]
    ports:
      - 127.0.0.1:8000:8000
    depends_on:
      setup:
        condition: service_completed_successfully
    restart: unless-stopped

volumes:
  minio:
  prefect:
