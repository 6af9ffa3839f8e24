"""Report each class's score before and after fine-tuning."""

from collections.abc import Sequence

import numpy as np

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.model.training.validation import ClassScores, compute_class_scores

_MAX_IMAGE_COUNT = 100


def format_comparison(
    base: ModelFiles, result: ModelFiles, images: Sequence[LabelledImage], device: str
) -> str:
    """Tabulate both models' AP50 and detection count, on at most `_MAX_IMAGE_COUNT` of `images`."""
    sample = [
        images[i] for i in np.random.default_rng(0).permutation(len(images))[:_MAX_IMAGE_COUNT]
    ]
    before, after = (
        compute_class_scores(HSGDet.load(f).to(device), sample) for f in (base, result)
    )
    classes = result.config.taxonomy.classes
    width = max(map(len, ["class", *classes]))
    lines = [f"{'class':<{width}}  AP50 before  AP50 after  detections before  detections after"]
    lines += [
        f"{name:<{width}}  {_format_precision(before, name):>11}  "
        f"{_format_precision(after, name):>10}  "
        f"{before.detection_counts[name]:>17}  {after.detection_counts[name]:>16}"
        for name in classes
    ]
    return "\n".join(lines)


def _format_precision(scores: ClassScores, name: str) -> str:
    return f"{100 * scores.precisions[name]:.1f}" if name in scores.precisions else "-"
