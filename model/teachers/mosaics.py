"""Pack four small images into one teacher input, since the input size is fixed."""

from collections.abc import Sequence

import numpy as np

from hsgdet.model.arrays import ImageArray
from hsgdet.model.boxes import compute_box_areas, compute_intersection
from hsgdet.model.image_ops import resize_image
from hsgdet.model.teachers.interface import INPUT_SIDE, Proposals, Teacher

MAX_SMALL_SIDE = 400
IMAGES_PER_MOSAIC = 4
_MAX_AREA_FRACTION = 0.6
_MIN_INSIDE_FRACTION = 0.9
_SMALL_IMAGE_PROPOSAL_FRACTION = 0.42


def propose_in_mosaic(teacher: Teacher, images: Sequence[ImageArray]) -> list[Proposals]:
    """Return each image's best proposals in its own coordinates. Pass a large image alone."""
    is_small = max(images[0].shape[:2]) <= MAX_SMALL_SIDE
    cell_side = INPUT_SIDE // 2 if is_small else INPUT_SIDE
    max_count = round(teacher.max_proposals * (_SMALL_IMAGE_PROPOSAL_FRACTION if is_small else 1))
    mosaic, cells = np.zeros((INPUT_SIDE, INPUT_SIDE, 3), np.uint8), []
    for index, image in enumerate(images):
        scale = cell_side / max(image.shape[:2])
        height, width = (max(1, round(side * scale)) for side in image.shape[:2])
        x, y = index % 2 * cell_side, index // 2 * cell_side
        mosaic[y : y + height, x : x + width] = resize_image(image, width, height)
        cells.append((np.array([x, y, x + width, y + height], np.float32), scale))

    proposals, results = teacher.propose(mosaic), []
    for cell, scale in cells:
        intersection = compute_intersection(proposals.boxes, cell)
        is_in_cell = intersection > _MIN_INSIDE_FRACTION * compute_box_areas(proposals.boxes)
        # A box that touches two edges of its cell is background, clipped by the mosaic.
        is_in_cell &= (np.abs(proposals.boxes - cell) < 4).sum(axis=1) < 2
        is_in_cell &= intersection < _MAX_AREA_FRACTION * compute_box_areas(cell)
        cell_proposals = proposals.select_rows(np.flatnonzero(is_in_cell)[:max_count])
        results.append(
            cell_proposals._replace(
                polygons=(cell_proposals.polygons - cell[:2]) / np.float32(scale)
            )
        )
    return results
