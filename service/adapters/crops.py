"""Encode and check the crop that a taught example trains from."""

import numpy as np

from hsgdet.graph_store.adapters.examples import TrainingCrop
from hsgdet.model.arrays import FloatArray
from hsgdet.model.boxes import compute_box_sizes
from hsgdet.model.imagery.scene import Scene
from hsgdet.service.sightings.context_crops import encode_crop, validate_crop

MAX_CROP_SIDE = 768
_MIN_CROP_SIDE = 512
_CONTEXT_RATIO = 3


def choose_crop_side(object_side: float) -> float:
    """Both sides are in pixels at the working scale."""
    return max(_MIN_CROP_SIDE, _CONTEXT_RATIO * object_side)


def encode_training_crop(scene: Scene, box: FloatArray) -> TrainingCrop:
    """At the scene's edge, the crop is shifted inward, and so keeps its size."""
    limits = np.array([scene.width, scene.height])
    side = choose_crop_side((compute_box_sizes(box) * scene.scale).max())
    size = np.minimum(np.floor(side / np.array(scene.scale)), limits)
    origin = np.floor((box[:2] + box[2:] - size) / 2).clip(0, limits - size)
    content, crop_box, scale = encode_crop(
        scene, box, np.append(origin, origin + size), MAX_CROP_SIDE
    )
    return TrainingCrop(content=content, box=crop_box, scale=scale)


def validate_training_crop(crop: TrainingCrop) -> None:
    """Raises ValueError."""
    validate_crop(crop.content, crop.box, MAX_CROP_SIDE)
