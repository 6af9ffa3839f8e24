"""Detect clouds from pixel statistics, since CLIP can classify a small cloud as an island."""

from collections.abc import Sequence

import cv2
import numpy as np

from hsgdet.graph_store.sightings.sighting import Sighting
from hsgdet.model.arrays import FloatArray, ImageArray
from hsgdet.model.boxes import clip_boxes, scale_boxes
from hsgdet.model.class_naming import ClassNamer
from hsgdet.model.thresholds import DiscoveryThresholds
from hsgdet.service.sightings.context_crops import decode_context_crop

_CLOUD_WORD = "cloud"
_CONTEXT_SCALE = 1.4
_BACKGROUND_PERCENTILE, _FOREGROUND_PERCENTILE = 10, 95
_GRADIENT_PERCENTILE = 90
_CROSS_KERNEL = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


def is_cloud_cluster(
    cluster: Sequence[Sighting],
    clip_mean: FloatArray,
    namer: ClassNamer,
    thresholds: DiscoveryThresholds,
) -> bool:
    """Whether the median crop is white with no sharp edge, and CLIP does not rule out a cloud.

    A white roof in blurred imagery passes the pixel test alone, so both tests are needed.
    """
    if namer.compute_shortfall(clip_mean, _CLOUD_WORD) >= thresholds.cloud_shortfall:
        return False
    measurements = [_measure_crop(*decode_context_crop(sighting)) for sighting in cluster]
    brightness, chroma, edge_width = np.median(measurements, axis=0)
    return bool(
        brightness > thresholds.cloud_brightness
        and chroma < thresholds.cloud_chroma
        and edge_width > thresholds.cloud_edge_width
    )


def _measure_crop(pixels: ImageArray, box_xyxy: FloatArray) -> tuple[float, float, float]:
    """Return the brightest region's brightness and chroma, 0 to 255, and its edge width in pixels.

    The edge width is the contrast divided by the gradient on the sharpest part of the outline.
    """
    height, width = pixels.shape[:2]
    context = clip_boxes(scale_boxes(box_xyxy, _CONTEXT_SCALE), width, height)
    left, top = np.floor(context[:2]).astype(int)
    right, bottom = np.ceil(context[2:]).astype(int)
    crop = pixels[top:bottom, left:right].astype(np.float32)
    if min(crop.shape[:2]) < 2:  # too small for a gradient
        return 0, 0, 0
    brightness = crop.min(axis=2)
    low, high = np.percentile(brightness, [_BACKGROUND_PERCENTILE, _FOREGROUND_PERCENTILE])
    chroma = np.ptp(crop[brightness >= high].mean(axis=0))
    mask = (brightness > (low + high) / 2).astype(np.uint8)
    outline = cv2.morphologyEx(mask, cv2.MORPH_GRADIENT, _CROSS_KERNEL) > 0
    gradients = np.hypot(*np.gradient(brightness))[outline]
    gradient = np.percentile(gradients, _GRADIENT_PERCENTILE) if gradients.size else 0
    return high, chroma, (high - low) / gradient if gradient else 0
