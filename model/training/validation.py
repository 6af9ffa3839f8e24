"""Score the network on one window of each image, with no slicing and no service."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torchvision.ops import batched_nms

from hsgdet.model.arrays import ImageArray
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.image_ops import pad_to_multiple
from hsgdet.model.metrics import ScoredBoxes, compute_class_average_precisions
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.model.runtime.interface import ALL_OUTPUTS

_MAX_IOU = 0.55
_MAX_WINDOW_SIDE = 1024
_MIN_COUNTED_SCORE = 0.35


class ClassScores(NamedTuple):
    precisions: dict[str, float]
    """Upright AP50 of each trained class that the images label."""
    detection_counts: Counter[str]


def compute_class_scores(network: HSGDet, images: Sequence[LabelledImage]) -> ClassScores:
    labelled, predictions = [], []
    for image in images:
        pixels, window = _read_window(image)
        labelled.append(window.select_labels([n in window.labelled_classes for n in window.labels]))
        predictions.append(_predict_boxes(network, pixels))
    precisions = compute_class_average_precisions(labelled, predictions)
    return ClassScores(
        {n: value for n, value in precisions.items() if n in network.config.taxonomy.classes},
        Counter(
            label
            for boxes in predictions
            for label, score in zip(boxes.labels, boxes.scores, strict=True)
            if score >= _MIN_COUNTED_SCORE
        ),
    )


def _read_window(image: LabelledImage) -> tuple[ImageArray, LabelledImage]:
    """Crop to at most `_MAX_WINDOW_SIDE` pixels around the first label."""
    pixels = image.read_pixels()
    image_size = np.array(pixels.shape[1::-1])
    width, height = size = np.minimum(image_size, _MAX_WINDOW_SIDE)
    centre = image.boxes[0].reshape(2, 2).mean(axis=0) if image.labels else image_size / 2
    left, top = np.clip(centre - size / 2, 0, image_size - size).astype(int)
    right, bottom = left + width, top + height
    labels = image.crop_labels((left, top, right, bottom), (width, height))
    return pixels[top:bottom, left:right], labels


@torch.no_grad()
def _predict_boxes(network: HSGDet, pixels: ImageArray) -> ScoredBoxes:
    config = network.eval().config
    inputs = torch.tensor(pad_to_multiple(pixels, config.side_multiple))[None]
    outputs = network(inputs.to(network.image_mean.device))
    by_name = {name: output[0] for name, output in zip(ALL_OUTPUTS, outputs, strict=True)}
    scores, classes = by_name["class_scores"].max(dim=1)
    rows = batched_nms(by_name["boxes"], scores, classes, _MAX_IOU)
    boxes = by_name["boxes"][rows].clamp(0, max(inputs.shape)).cpu().numpy()
    labels = [config.taxonomy.classes[index] for index in classes[rows].tolist()]
    return ScoredBoxes(boxes, scores[rows].cpu().numpy(), labels)
