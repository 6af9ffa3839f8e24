# Targets: `cpu` (the default), which has no CUDA libraries, and `gpu`.
# Both install the pinned dependencies before the source, so a source change reuses that layer.

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1
# rasterio's wheel links against the system's expat.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libexpat1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 hsgdet \
    && install -d -o hsgdet /home/hsgdet/.cache /home/hsgdet/hsgdet-data
COPY requirements/runtime.txt /requirements.txt
WORKDIR /home/hsgdet
EXPOSE 8000
CMD ["hsgdet", "serve", "--host", "0.0.0.0"]

FROM base AS gpu-dependencies
RUN pip install --no-deps -r /requirements.txt

# PyPI's torch for Linux needs the CUDA libraries, so this takes the same version from PyTorch's
# CPU index. Only torch and torchvision come from that index.
FROM base AS cpu-dependencies
RUN grep -E '^(torch|torchvision)==' /requirements.txt > /tmp/torch.txt \
    && grep -Ev '^(torch==|torchvision==|triton==|nvidia-|cuda-)' /requirements.txt \
        | sed 's/^onnxruntime-gpu==/onnxruntime==/' > /tmp/other.txt \
    && pip install --no-deps -r /tmp/torch.txt --index-url https://download.pytorch.org/whl/cpu \
    && pip install --no-deps -r /tmp/other.txt

FROM base AS wheel
COPY pyproject.toml README.md LICENSE /source/
COPY graph_store /source/graph_store
COPY migrations /source/migrations
COPY model /source/model
COPY service /source/service
COPY src /source/src
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM gpu-dependencies AS gpu
RUN --mount=from=wheel,source=/wheels,target=/wheels pip install --no-deps /wheels/*.whl
USER hsgdet

FROM cpu-dependencies AS cpu
RUN --mount=from=wheel,source=/wheels,target=/wheels pip install --no-deps /wheels/*.whl
USER hsgdet
