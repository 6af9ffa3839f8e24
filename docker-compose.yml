# Put HSGDET_API_KEY and POSTGRES_PASSWORD in .env first; docs/deployment.md has the command.

# A name with no value takes it from the shell or .env, and is otherwise unset. The listening
# address and the data and cache directories are absent, since ports and volumes depend on them.
x-settings: &settings
  HSGDET_ADAPTER_TRAINING:
  HSGDET_ATTRIBUTES:
  HSGDET_BASE_MAP_ATTRIBUTION:
  HSGDET_BASE_MAP_URL:
  HSGDET_CLIP_CROPS_PER_TILE:
  HSGDET_CLIP_DIR:
  HSGDET_CLUSTER_SIMILARITY:
  HSGDET_CLUSTER_SIZE:
  HSGDET_JOB_HOURS:
  HSGDET_LARGE_CLIP:
  HSGDET_MAX_BATCH:
  HSGDET_MAX_BODY_BYTES:
  HSGDET_MAX_BUFFER_BYTES:
  HSGDET_MAX_CLASSES_A_DAY:
  HSGDET_MAX_COLLECTION_DETECTIONS:
  HSGDET_MAX_CROPS:
  HSGDET_MAX_FILES:
  HSGDET_MAX_IMAGERY_BYTES:
  HSGDET_MAX_JOBS:
  HSGDET_MAX_JOB_BYTES:
  HSGDET_MAX_PENDING:
  HSGDET_MAX_PIXELS:
  HSGDET_MAX_QUEUE:
  HSGDET_MAX_SCENE_BYTES:
  HSGDET_MAX_SCENE_PIXELS:
  HSGDET_MAX_WAITING:
  HSGDET_MAX_WAIT_MS:
  HSGDET_MEMORY_BUDGET_BYTES:
  HSGDET_MODEL:
  HSGDET_PRECISION:
  HSGDET_RAY_MAX_REPLICAS:
  HSGDET_RAY_MIN_REPLICAS:
  HSGDET_RUNTIME:
  HSGDET_SETTLED_SUPPORT:
  HSGDET_THREADS:
  HSGDET_UNKNOWN_SCORE:
  HSGDET_URL_PREFIXES:
  HSGDET_WEBHOOK_SECRET:
  HSGDET_WEBHOOK_URL:
  HSGDET_WORKERS:
  HSGDET_DEVICE: cpu
  HSGDET_DATABASE_URL: postgresql://hsgdet@postgres/hsgdet
  HSGDET_REDIS_URL: redis://redis
  PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in .env}

x-keys: &keys
  HSGDET_API_KEY: ${HSGDET_API_KEY:?set HSGDET_API_KEY in .env}
  HSGDET_DETECT_KEYS: ${HSGDET_DETECT_KEYS:-}
  HSGDET_READ_KEYS: ${HSGDET_READ_KEYS:-}

x-hsgdet: &hsgdet
  build: &build
    context: .
    dockerfile: docker/Dockerfile
    target: cpu
  init: true
  stop_grace_period: 130s
  restart: unless-stopped
  volumes:
    - ./models:/home/hsgdet/models:ro
    - cache:/home/hsgdet/.cache
  depends_on:
    postgres:
      condition: service_healthy
    redis:
      condition: service_healthy

x-api: &api
  volumes:
    - ./models:/home/hsgdet/models:ro
    - cache:/home/hsgdet/.cache
    - jobs:/home/hsgdet/hsgdet-data
  command: ["hsgdet", "serve", "--host", "0.0.0.0"]
  healthcheck:
    test: ["CMD", "python", "-c", "import os, urllib.request as r; r.urlopen('http://127.0.0.1:%s/readyz' % os.getenv('HSGDET_PORT', 8000))"]
    interval: 10s
    timeout: 5s
    start_period: 90s

x-gpu: &gpu
  profiles: ["gpu"]
  build:
    <<: *build
    target: gpu
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: 1
            capabilities: ["gpu"]

services:
  api:
    <<: [*api, *hsgdet]
    environment:
      <<: [*settings, *keys]
    ports:
      - "127.0.0.1:8000:8000"

  api-gpu:
    <<: [*gpu, *api, *hsgdet]
    environment:
      <<: [*settings, *keys]
      HSGDET_DEVICE: cuda
    ports:
      - "127.0.0.1:8001:8000"

  worker: &worker
    <<: *hsgdet
    command: ["hsgdet", "worker"]
    environment: *settings
    healthcheck:
      test: ["CMD", "hsgdet", "worker", "--check"]
      interval: 30s
      timeout: 20s
      start_period: 90s

  worker-gpu:
    <<: [*gpu, *worker]
    environment:
      <<: *settings
      HSGDET_DEVICE: cuda

  postgres:
    image: postgres:15
    # Each HTTP process of a GPU server may open 15 connections.
    command: ["postgres", "-c", "max_connections=300"]
    restart: unless-stopped
    environment:
      POSTGRES_USER: hsgdet
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "hsgdet"]
      interval: 5s

  redis:
    image: redis:7
    restart: unless-stopped
    # A sighting is written to disk before the response is sent.
    command: ["redis-server", "--appendonly", "yes", "--appendfsync", "always"]
    volumes:
      - redis:/data
    healthcheck:
      test: ["CMD", "redis-cli", "ping"]
      interval: 5s

volumes:
  cache:
  jobs:
  postgres:
  redis:
