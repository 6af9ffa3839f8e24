"""Retain the base model's classes when fine-tuning on data that has few or none of them."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from hsgdet.model.config import ModelConfig
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.network.decoder import LayerOutput
from hsgdet.model.network.geometry import compute_centres_and_sizes, compute_pairwise_iou
from hsgdet.model.network.hsgdet import HSGDet, NetworkOutput
from hsgdet.model.network.proposals import DenseOutput
from hsgdet.model.training.batch import Batch
from hsgdet.model.training.box_loss import split_rectangles

_MIN_IMAGES_PER_CLASS = 50
_MAX_LABEL_IOU = 0.2
_BACKGROUND_WEIGHT = 0.01
_LOGIT_WEIGHT, _BOX_WEIGHT = 2.0, 4.0


def find_retained_classes(
    images: Iterable[LabelledImage], old_classes: Collection[str]
) -> tuple[str, ...]:
    """Return the `old_classes` that are in too few `images` for training to preserve them."""
    image_counts = Counter(name for image in images for name in set(image.labels))
    return tuple(name for name in old_classes if image_counts[name] < _MIN_IMAGES_PER_CLASS)


def build_class_precedence(
    base: ModelConfig, classes: Sequence[str], retained: Sequence[str]
) -> dict[str, tuple[str, ...]]:
    """Map each class to the `retained` ones that it has never been trained against."""
    precedence = {
        name: tuple(other for other in base.class_precedence.get(name, ()) if other in retained)
        if name in base.taxonomy.classes
        else tuple(retained)
        for name in classes
    }
    return {name: others for name, others in precedence.items() if others}


class RetentionLoss:
    """Distils the base network's outputs for `retained` classes, in images that do not label them.

    Logits are matched, not probabilities, so background also constrains an absent class.
    """

    def __init__(self, base_network: HSGDet, network: HSGDet, retained: Sequence[str]) -> None:
        device = network.image_mean.device
        self._base_network = base_network.to(device).eval()
        self._base_columns, self._columns = (
            torch.tensor([n.config.taxonomy.classes.index(c) for c in retained], device=device)
            for n in (base_network, network)
        )

    def __call__(self, output: NetworkOutput, batch: Batch, queries: int) -> dict[str, Tensor]:
        with torch.no_grad():
            base = self._base_network.compute_outputs(batch.pixels, queries, output.start_boxes)
        given = LayerOutput._make(tensor[:, queries:] for tensor in base.layers[-1])
        return {
            "dense_retention": self._compare_outputs(output.dense, base.dense, batch),
            "retention": self._compare_outputs(output.layers[-1], given, batch),
        }

    def _compare_outputs(
        self, actual: DenseOutput | LayerOutput, base: DenseOutput | LayerOutput, batch: Batch
    ) -> Tensor:
        """The loss over (batch, n) predictions, weighted by the base network's class scores."""
        expected_logits = base.class_logits.index_select(2, self._base_columns)
        logit_errors = functional.smooth_l1_loss(
            actual.class_logits.index_select(2, self._columns), expected_logits, reduction="none"
        )
        sizes = compute_centres_and_sizes(base.boxes)[1].repeat(1, 1, 2)
        box_errors = ((actual.boxes - base.boxes) / sizes).abs().mean(dim=2)
        if self._base_network.config.has_refinement_heads:
            box_errors = box_errors + (actual.shapes - base.shapes).abs().mean(dim=2)
        # On a labelled object, the label decides the box.
        overlaps = compute_pairwise_iou(
            base.boxes, split_rectangles(batch.rectangles).compute_envelopes()
        )
        is_unlabelled = (overlaps * (batch.classes >= 0)[:, None]).amax(dim=2) < _MAX_LABEL_IOU
        errors = (
            _LOGIT_WEIGHT * logit_errors + _BOX_WEIGHT * (box_errors * is_unlabelled)[..., None]
        )
        weights = expected_logits.sigmoid() + _BACKGROUND_WEIGHT
        weights = weights * ~batch.labelled.index_select(1, self._columns)[:, None]
        return (errors * weights).sum() / weights.sum().clamp(min=1)
