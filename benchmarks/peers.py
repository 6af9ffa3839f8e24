"""Other detectors, as forward passes only, on a 768 px tile."""

import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import onnxruntime
import torch
from torch import nn
from torchvision.ops import box_convert

from benchmarks.tiles import TILE_SIZE
from hsgdet.model.data.datasets import load_split
from hsgdet.model.image_ops import resize_image
from hsgdet.model.metrics import ScoredBoxes, compute_class_average_precisions, list_scored_classes
from hsgdet.model.runtime.devices import count_cpu_cores
from hsgdet.model.teachers.owl import HUB_NAME, preprocess_owl_input

Forward = Callable[[], object]
_DOTA_CLASS_COUNT = 15


class OwlVit(nn.Module):
    """Prompted with the class names, which are embedded once."""

    def __init__(self, names: list[str]) -> None:
        # Lazy: the YOLO peers do not need the `train` extra.
        from transformers import AutoTokenizer, OwlViTForObjectDetection

        super().__init__()
        self.network = OwlViTForObjectDetection.from_pretrained(HUB_NAME).eval()
        prompts = AutoTokenizer.from_pretrained(HUB_NAME)(names, padding=True, return_tensors="pt")
        with torch.no_grad():
            text = self.network.owlvit.get_text_features(**prompts).pooler_output
        self.register_buffer("queries", text[None])

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        grid = self.network.image_embedder(pixels)[0]
        features = grid.flatten(1, 2)
        logits, _ = self.network.class_predictor(features, self.queries)
        return logits, self.network.box_predictor(features, grid)


def build_owl_forward(names: list[str]) -> Forward:
    return partial(OwlVit(names), torch.randn(1, 3, TILE_SIZE, TILE_SIZE))


def build_owl_forwards(names: list[str]) -> dict[str, Forward]:
    owl, pixels = OwlVit(names), torch.randn(1, 3, TILE_SIZE, TILE_SIZE)
    onnx_forward = build_onnx_forward(export_peer(owl, pixels), pixels)
    return {"owlvit": partial(owl, pixels), "owlvit_onnx": onnx_forward}


def export_peer(network: nn.Module, pixels: torch.Tensor) -> bytes:
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        path = Path(directory, "peer.onnx")
        torch.onnx.export(network, (pixels,), path, input_names=["pixels"], dynamo=False)
        return path.read_bytes()


def build_onnx_forward(graph: bytes, pixels: torch.Tensor, thread_count: int = 0) -> Forward:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return partial(session.run, None, {"pixels": pixels.numpy()})


def build_ultralytics_model(class_name: str, configuration: str, class_count: int) -> nn.Module:
    """Build a model from its configuration, with random weights: valid for timing only."""
    threads = torch.get_num_threads()
    os.environ.update(YOLO_OFFLINE="1", YOLO_VERBOSE="false")
    try:
        with patch.dict(os.environ):  # its import sets OMP_NUM_THREADS, which servers would inherit
            from ultralytics.nn import tasks
    except ImportError as error:
        raise SystemExit("run: pip install --no-deps ultralytics") from error
    torch.set_num_threads(threads)
    network = getattr(tasks, class_name)(configuration, nc=class_count, verbose=False)
    return network.eval().fuse(False)


def build_yolo_world_forward(class_count: int) -> Forward:
    network = build_ultralytics_model("WorldModel", "yolov8s-worldv2.yaml", class_count)
    return partial(network, torch.rand(1, 3, TILE_SIZE, TILE_SIZE))


def measure_yolo26_rates(device: str, batch_size: int) -> dict[str, float]:
    """Return the tiles a second of YOLO26s-obb, for each way of running it on `device`."""
    network = build_ultralytics_model("OBBModel", "yolo26s-obb.yaml", _DOTA_CLASS_COUNT)
    if device == "cuda":
        network.to(device, torch.float16, memory_format=torch.channels_last)
        pixels = torch.rand(batch_size, 3, TILE_SIZE, TILE_SIZE, device=device).half()
        rate = measure_calls_per_second(lambda: (network(pixels), torch.cuda.synchronize()), 30)
        return {f"PyTorch, half precision, batches of {batch_size}": batch_size * rate}
    head, pixels = network.model[-1], torch.rand(1, 3, TILE_SIZE, TILE_SIZE)
    head.export, head.format = True, "onnx"
    core_count, graph = count_cpu_cores(), export_peer(network, pixels)
    threaded, single = (build_onnx_forward(graph, pixels, count) for count in (core_count, 1))
    with ThreadPoolExecutor(core_count) as pool:
        rates = list(pool.map(measure_calls_per_second, [single] * core_count, [5] * core_count))
    return {
        f"ONNX Runtime, {core_count} threads": measure_calls_per_second(threaded, 9),
        "ONNX Runtime, one stream for each core": sum(rates),
    }


@torch.inference_mode()
def measure_calls_per_second(forward: Forward, repeats: int = 3) -> float:
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        forward()
        seconds.append(time.perf_counter() - start)
    return 1 / statistics.median(seconds[1:])


@torch.inference_mode()
def measure_owl_map50(directory: Path) -> float:
    """Zero-shot, on `val`, with each image scaled to its input."""
    images, predictions = load_split(directory, "val"), []
    owl = OwlVit(names := list_scored_classes(images))
    for image in images:
        pixels = image.read_pixels()
        logits, boxes = owl(preprocess_owl_input(resize_image(pixels, TILE_SIZE, TILE_SIZE)))
        scores, classes = logits[0].max(dim=1)
        corners = box_convert(boxes[0], "cxcywh", "xyxy").numpy() * (pixels.shape[1::-1] * 2)
        predictions.append(ScoredBoxes(corners, scores.numpy(), [names[i] for i in classes]))
    return fmean(compute_class_average_precisions(images, predictions).values())
