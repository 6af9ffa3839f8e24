"""Training samples for an adapter: orange discs on a noisy green background."""

import cv2
import numpy as np

from hsgdet.model.adapter.samples import Annotation, TrainingSample
from hsgdet.model.boxes import as_boxes, boxes_to_polygons

DISC_ID = 1000
DISC_COLOUR = (250, 140, 20)


def make_annotation(key, box, class_id=DISC_ID, **fields):
    return Annotation(key, class_id, boxes_to_polygons(as_boxes(box))[0], **fields)


def make_disc_sample(centres, seed=0, radius=14, side=256, class_id=DISC_ID, **fields):
    """Annotate a disc at each of `centres`, with the key (seed, index)."""
    noise = np.random.default_rng(seed).normal(0, 12, (side // 8, side // 8, 3))
    pixels = (cv2.resize(noise, (side, side)) + np.array([70, 100, 60])).astype(np.uint8)
    annotations = []
    for index, (x, y) in enumerate(centres):
        cv2.circle(pixels, (x, y), radius, DISC_COLOUR, -1)
        box = x - radius, y - radius, x + radius + 1, y + radius + 1
        annotations.append(make_annotation((seed, index), box, class_id, **fields))
    return TrainingSample(pixels, annotations)
