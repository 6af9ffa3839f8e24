"""Speed, memory and accuracy benchmarks. Ratios compare measurements from one run."""

import hsgdet.model  # noqa: F401 (disables telemetry before a benchmark imports ONNX Runtime)
