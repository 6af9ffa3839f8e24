"""An image's labels and teacher targets, joined into one table of boxes."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from hsgdet.model.arrays import BoolArray, FloatArray, IntArray
from hsgdet.model.boxes import as_boxes, boxes_to_polygons, compute_box_areas, polygons_to_boxes
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.embeddings import CLIP_WIDTH, centre_embeddings
from hsgdet.model.lexicon.lexicon import Lexicon
from hsgdet.model.teachers.cache import TeacherTargets
from hsgdet.model.teachers.pseudo_boxes import select_pseudo_boxes
from hsgdet.model.training.batch import OTHER_CLASS, PSEUDO_BOX, BoxKind, Example, fit_rectangles

_WORD_LOGIT_SCALE = 40
_BACKGROUND_PENALTY = 0.85  # under 1, since CLIP often classifies a single tree as woodland
_MAX_BACKGROUND_REGIONS = 5
_MAX_NAMED_REGIONS = 3
_UPRIGHT_FILL = 0.85
_ROUND_CLASS_FRACTION = 0.8


@dataclass(frozen=True)
class ExampleBuilder:
    classes: Sequence[str]
    round_classes: Collection[str]
    image_mean: FloatArray
    lexicon: Lexicon

    def build(self, image: LabelledImage, targets: TeacherTargets | None) -> Example:
        """`targets` is None for an image that the teachers did not process."""
        kinds = [self._get_kind(image, name) for name in image.labels]
        classes = [
            self.classes.index(n) if n in self.classes else OTHER_CLASS for n in image.labels
        ]
        polygons, confidence = [image.polygons], [1.0] * len(classes)
        regions, embeddings = self._embed_names(image)
        if targets:
            proposals = targets.proposals
            count = len(proposals.scores) - targets.unembedded_count
            centred = centre_embeddings(targets.region_embeddings, self.image_mean)
            # Teachers also propose lawns, shadows and roads; CLIP's background score lowers these.
            background = self.lexicon.compute_background_probability(
                centred[:count], _WORD_LOGIT_SCALE
            )
            background = np.pad(background, (0, targets.unembedded_count))
            scores = proposals.scores * (1 - _BACKGROUND_PENALTY * background)
            rows = select_pseudo_boxes(proposals.boxes, scores, image.boxes)
            polygons.append(proposals.polygons[rows])
            upright = BoxKind.ROUND if targets.has_shapes else BoxKind.UPRIGHT
            kinds += np.where(proposals.is_oriented[rows], BoxKind.ORIENTED, upright).tolist()
            classes += [PSEUDO_BOX] * len(rows)
            confidence += np.sqrt(scores[rows]).tolist()
            rejected = np.setdiff1d(np.arange(count), rows)
            rejected = rejected[:: len(rejected) // _MAX_BACKGROUND_REGIONS + 1]
            embedded = np.concatenate(
                [rows[rows < count], rejected, np.arange(count, len(centred))]
            )
            regions = np.concatenate([regions, targets.regions[embedded]])
            embeddings = np.concatenate([embeddings, centred[embedded]])
        return Example(
            image=image,
            polygons=np.concatenate(polygons).astype(np.float32),
            kinds=np.array(kinds, np.int64),
            classes=np.array(classes, np.int64),
            confidence=np.array(confidence, np.float32),
            regions=boxes_to_polygons(regions),
            embeddings=embeddings.astype(np.float16),
            labelled=self._find_labelled(image),
            has_teacher_targets=targets is not None,
        )

    def _get_kind(self, image: LabelledImage, name: str) -> BoxKind:
        if name in self.round_classes:
            return BoxKind.ROUND
        return BoxKind.ORIENTED if image.is_oriented else BoxKind.UPRIGHT

    def _find_labelled(self, image: LabelledImage) -> BoolArray:
        return np.array([image.is_background or n in image.labelled_classes for n in self.classes])

    def _embed_names(self, image: LabelledImage) -> tuple[FloatArray, FloatArray]:
        """Return the largest boxes of each untrained label, with its name's text embedding."""
        rows_by_name: dict[str, list[int]] = defaultdict(list)
        for row in np.argsort(-compute_box_areas(image.boxes), kind="stable"):
            if (
                name := image.labels[row]
            ) not in self.classes and name in self.lexicon.word_indices:
                rows_by_name[name].append(row)
        rows: IntArray = np.array(
            [r for v in rows_by_name.values() for r in v[:_MAX_NAMED_REGIONS]], int
        )
        words = [self.lexicon.word_indices[image.labels[row]] for row in rows]
        return as_boxes(image.boxes[rows]), self.lexicon.centred_embeddings[words].reshape(
            -1, CLIP_WIDTH
        )


def find_round_classes(images: Sequence[LabelledImage]) -> set[str]:
    """Return the classes with no orientation: those that oriented datasets label upright."""
    is_upright = defaultdict(list)
    for image in images:
        if image.is_oriented:
            areas = fit_rectangles(image.polygons)[:, 2:4].prod(axis=1)
            fills = areas / compute_box_areas(polygons_to_boxes(image.polygons)).clip(1e-6)
            for name, fill in zip(image.labels, fills.tolist(), strict=True):
                is_upright[name].append(fill > _UPRIGHT_FILL)
    return {name for name, flags in is_upright.items() if np.mean(flags) > _ROUND_CLASS_FRACTION}
