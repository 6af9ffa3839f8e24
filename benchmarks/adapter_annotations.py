"""Training samples as a user would make them, with every answer taken from a set's labels."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from hsgdet.model.adapter.samples import Annotation, CompleteArea, TrainingSample
from hsgdet.model.arrays import FloatArray
from hsgdet.model.boxes import boxes_to_polygons, compute_box_sizes
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.metrics import MIN_IOU, ScoredBoxes, mark_overlapping_boxes, match_truth
from hsgdet.service.adapters.crops import choose_crop_side
from hsgdet.service.options import DEFAULT_MIN_SCORE

EXAMPLE_COUNT = 5
REVIEW_COUNT = 30
COMPLETE_BOX_COUNT = 35
UNLABELLED_IMAGE_COUNT = 12
CORRECTIONS_PER_IMAGE = 2


class Annotator:
    """One random draw from `images`, which have labels of one class only."""

    def __init__(self, images: Sequence[LabelledImage], draw: int) -> None:
        self._rng = np.random.default_rng(draw)
        self.class_id = 0
        """Of the annotations. It is set once the class is in the vocabulary."""
        self._images = [images[index] for index in self._rng.permutation(len(images))]
        self.examples = [
            (image, image.boxes[self._rng.integers(len(image.boxes))])
            for image in self._images[:EXAMPLE_COUNT]
        ]
        self.other_images = self._images[EXAMPLE_COUNT:][:UNLABELLED_IMAGE_COUNT]
        """The rest of the user's collection."""

    def crop_examples(self, *, is_new: bool = True) -> list[TrainingSample]:
        """Return each example in the crop that teaching stores, with no other object annotated."""
        samples = []
        for index, (image, box) in enumerate(self.examples):
            pixels, side = image.read_pixels(), int(choose_crop_side(compute_box_sizes(box).max()))
            origin = np.minimum(
                (box[:2] + box[2:] - side) / 2, np.array(pixels.shape[1::-1]) - side
            )
            left, top = origin.clip(0).astype(int)
            [polygon] = boxes_to_polygons(box[None]) - (left, top)
            annotation = Annotation(("example", index), self.class_id, polygon, is_new=is_new)
            samples.append(
                TrainingSample(pixels[top : top + side, left : left + side], [annotation])
            )
        return samples

    def read_other_images(self) -> list[TrainingSample]:
        return [TrainingSample(image.read_pixels()) for image in self.other_images]

    def review_detections(self, detections: Sequence[ScoredBoxes]) -> list[TrainingSample]:
        """Accept or reject some `detections` of `other_images`, and correct no box.

        As in the review queue, half are random ones over `min_score`, and half are nearest to it.
        """
        found = [
            (index, polygon, score, is_hit)
            for index, (image, boxes) in enumerate(zip(self.other_images, detections, strict=True))
            for polygon, score, is_hit in zip(
                boxes.polygons,
                boxes.scores,
                match_truth(boxes.boxes, boxes.scores, image.boxes, MIN_IOU),
                strict=True,
            )
        ]
        scores = np.array([score for _, _, score, _ in found])
        random = self._rng.permutation(np.flatnonzero(scores >= DEFAULT_MIN_SCORE))
        order = [*random[: REVIEW_COUNT // 2], *np.abs(scores - DEFAULT_MIN_SCORE).argsort()]
        annotations = defaultdict(list)
        for row in list(dict.fromkeys(order))[:REVIEW_COUNT]:
            index, polygon, _, is_hit = found[row]
            annotations[index].append(
                Annotation(("review", row), self.class_id, polygon, not is_hit, is_drawn=False)
            )
        return [
            TrainingSample(image.read_pixels(), annotations[index])
            for index, image in enumerate(self.other_images)
        ]

    def correct_errors(self, detections: Sequence[ScoredBoxes]) -> list[TrainingSample]:
        """Reject false `detections` of `other_images` and add missed objects, a few per image."""
        samples = []
        for image, found in zip(self.other_images, detections, strict=True):
            returned = found.select_best(int((found.scores >= DEFAULT_MIN_SCORE).sum()))
            is_false = ~mark_overlapping_boxes(returned.boxes, image.boxes)
            is_missed = ~mark_overlapping_boxes(image.boxes, returned.boxes)
            missed = boxes_to_polygons(image.boxes[is_missed][:CORRECTIONS_PER_IMAGE])
            annotations = self.annotate_polygons(image, missed, is_drawn=True) + [
                Annotation((image.path, "false", index), self.class_id, polygon, is_rejected=True)
                for index, polygon in enumerate(returned.polygons[is_false][:CORRECTIONS_PER_IMAGE])
            ]
            samples.append(TrainingSample(image.read_pixels(), annotations))
        return samples

    def select_complete_images(self) -> list[LabelledImage]:
        """Return the first images that hold `COMPLETE_BOX_COUNT` boxes."""
        counts = np.cumsum([len(image.boxes) for image in self._images])
        return self._images[: int((counts < COMPLETE_BOX_COUNT).sum()) + 1]

    def label_complete_images(self) -> list[TrainingSample]:
        return [
            TrainingSample(
                pixels := image.read_pixels(),
                self.annotate_polygons(image, boxes_to_polygons(image.boxes), is_drawn=True),
                [CompleteArea(self.class_id, (0, 0, pixels.shape[1], pixels.shape[0]))],
            )
            for image in self.select_complete_images()
        ]

    def annotate_polygons(
        self, image: LabelledImage, polygons: FloatArray, *, is_drawn: bool
    ) -> list[Annotation]:
        return [
            Annotation((image.path, index), self.class_id, polygon, is_drawn=is_drawn)
            for index, polygon in enumerate(polygons)
        ]
