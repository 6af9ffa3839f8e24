"""Calibrate a model's activation ranges, with which x86-64 CPUs run its convolutions in int8.

Usage: python -m benchmarks.quantization IMAGE_DIRECTORY... [--model NAME] [--images N]

It writes `activation_ranges.json` in the model's directory. Use training images. Then compare
`hsgdet eval` with and without HSGDET_PRECISION=float32, and delete the file if accuracy drops.
"""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.data.images import load_image_directory
from hsgdet.model.image_ops import pad_to_multiple
from hsgdet.model.runtime.activation_ranges import ActivationRanges
from hsgdet.model.runtime.export_cache import open_onnx_export
from hsgdet.model.runtime.quantization import ACTIVATIONS
from hsgdet.service.settings import Settings

CROP_SIDE = 384
# In int8, the earlier stages would multiply a score's squared error by 5 to 11, for 10% of speed.
FIRST_QUANTIZED_NODE = "/encoder/backbone/blocks.5/"
QUANTIZED_SCOPES = ("/encoder/backbone/", "/pyramid/", "/dense_head/towers")
QUANTIZED_OPERATORS = ("Conv", "Add", "Resize", *ACTIVATIONS)


def list_quantized_tensors(graph: onnx.GraphProto) -> list[str]:
    nodes = [
        node
        for node in graph.node
        if node.op_type in QUANTIZED_OPERATORS and node.name.startswith(QUANTIZED_SCOPES)
    ]
    starts = [i for i, node in enumerate(nodes) if node.name.startswith(FIRST_QUANTIZED_NODE)]
    if not starts:
        raise SystemExit("only a model with the light encoder and its own stem can be quantized")
    nodes = nodes[starts[0] :]
    # An activation is fused with the convolution before it.
    fused = {node.input[0] for node in nodes if node.op_type in ACTIVATIONS}
    return [nodes[0].input[0], *(node.output[0] for node in nodes if node.output[0] not in fused)]


def iter_crops(directories: Iterable[Path], image_count: int) -> Iterator[np.ndarray]:
    """Yield the centres of about `image_count` evenly spaced images of each directory."""
    for directory in directories:
        images = load_image_directory(directory)
        for image in images[:: len(images) // image_count + 1]:
            pixels = image.read_pixels()
            top, left = (max(side - CROP_SIDE, 0) // 2 for side in pixels.shape[:2])
            yield pad_to_multiple(pixels[top : top + CROP_SIDE, left : left + CROP_SIDE], 32)


def calibrate_ranges(files: ModelFiles, crops: Iterable[np.ndarray]) -> ActivationRanges:
    with open_onnx_export(files, Settings().cache_dir) as export:
        model = onnx.load(export)
    names = list_quantized_tensors(model.graph)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), None, ["CPUExecutionProvider"]
    )
    extremes = np.array(
        [[(a.min(), a.max()) for a in session.run(names, {"pixels": crop[None]})] for crop in crops]
    )
    ranges = {
        name: (round(float(minima.min(initial=0)), 3), round(float(maxima.max()), 3))
        for name, (minima, maxima) in zip(names, extremes.transpose(1, 2, 0), strict=True)
    }
    for node in model.graph.node:
        if node.op_type == "Resize" and node.output[0] in ranges:  # it then copies the codes
            ranges[node.output[0]] = ranges[node.input[0]]
    return ActivationRanges(fingerprint=files.fingerprint, ranges=ranges)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--model", default="default")
    parser.add_argument("--images", type=int, default=60, help="images from each directory")
    arguments = parser.parse_args()
    files = ModelFiles.find(arguments.model)
    calibrate_ranges(files, iter_crops(arguments.directories, arguments.images)).save(files)


if __name__ == "__main__":
    main()
