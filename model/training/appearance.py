"""Fit the appearance projection to separate objects and be invariant to augmentation."""

import numpy as np
import torch
from torch import Tensor

from hsgdet.model.embeddings import APPEARANCE_WIDTH
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.model.training.augment import apply_photometric_augmentation
from hsgdet.model.training.sampler import CropSampler
from hsgdet.model.training.step import jitter_boxes

_SIDE, _CROP_COUNT, _BOX_COUNT = 256, 8, 10
_MIN_OBJECTNESS = 0.25
_NOISE_FLOOR = 20
# Weights of the embedding, the query, and the maps at strides 16 and 32 (mostly scene context).
_INPUT_WEIGHTS = (1, 1, 1, 0.5)


@torch.no_grad()
def fit_appearance_head(network: HSGDet, sampler: CropSampler, batches: int) -> None:
    """Fit by PCA, after whitening the variation that rotation and photometric changes cause."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    views = [_embed_two_views(network.eval(), sampler, rng) for _ in range(batches)]
    first, second = (
        [torch.cat(part) for part in zip(*v, strict=True)] for v in zip(*views, strict=True)
    )
    if len(first[0]) < APPEARANCE_WIDTH:
        return  # too few detections to estimate the covariance
    weighted = zip(_INPUT_WEIGHTS, first, strict=True)
    scale = torch.cat([w * (p.var(0).sum() + 1e-6).rsqrt().expand(p.shape[1]) for w, p in weighted])
    first_view, second_view = (torch.cat(parts, dim=1) * scale for parts in (first, second))
    noise, axes = torch.linalg.eigh(torch.cov((first_view - second_view).T))
    whitening = axes * (noise.relu() + _NOISE_FLOOR * noise.mean()).rsqrt()
    all_views = torch.cat([first_view, second_view])
    _, components = torch.linalg.eigh(torch.cov((all_views @ whitening).T))
    projection = scale[:, None] * whitening @ components[:, -APPEARANCE_WIDTH:]
    network.appearance_head.mean.copy_(all_views.mean(dim=0) / scale)
    network.appearance_head.projection.copy_(projection / projection.abs().max())


def _embed_two_views(
    network: HSGDet, sampler: CropSampler, rng: np.random.Generator
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the features of detected objects, before and after rotation and augmentation."""
    device, pixels = network.image_mean.device, sampler.draw_batch(rng, _SIDE, _CROP_COUNT).pixels
    output = network.compute_outputs(pixels.to(device), _BOX_COUNT)
    is_detected = output.layers[-1].objectness.sigmoid() > _MIN_OBJECTNESS
    rotated = [
        apply_photometric_augmentation(np.rot90(crop).copy(), rng) for crop in pixels.numpy()
    ]
    x1, y1, x2, y2 = output.start_boxes.unbind(-1)
    boxes = jitter_boxes(torch.stack([y1, _SIDE - x2, y2, _SIDE - x1], dim=-1))
    rotated_output = network.compute_outputs(
        torch.from_numpy(np.stack(rotated)).to(device), _BOX_COUNT, boxes
    )
    return [p[is_detected] for p in output.features], [
        p[:, _BOX_COUNT:][is_detected] for p in rotated_output.features
    ]
