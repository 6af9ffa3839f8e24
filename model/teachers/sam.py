"""Class-agnostic boxes from SAM 2.1's masks: good on trees, roof fixtures and large structures."""

from collections.abc import Mapping
from typing import Any, ClassVar

import cv2
import numpy as np
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torchvision.ops import nms

from hsgdet.model.arrays import FloatArray, ImageArray
from hsgdet.model.boxes import suppress_overlaps
from hsgdet.model.image_ops import resize_image
from hsgdet.model.teachers.dependencies import import_transformers
from hsgdet.model.teachers.interface import INPUT_SIDE, Proposals
from hsgdet.model.teachers.outlines import fit_polygon

_SAM_SIDE = 1024
_MASK_STRIDE = 3  # input pixels for each cell of a 256 px mask
_PROMPTS_PER_BATCH = 64
_RING = np.ones((7, 7), np.uint8)
_MIDPOINT_SCORE = 0.55


class SamTeacher:
    settings: ClassVar[Mapping[str, Any]] = {
        "model": "facebook/sam2.1-hiera-tiny",
        "grid_side": 14,
        "blob_sigmas": [3, 7, 16],
        "points_per_sigma": 62,
        "min_mask_cells": 8,
        "candidate_count": 240,
        "full_contrast": 16,
        "area_exponent": 0.05,
    }
    max_proposals: ClassVar[int] = 72
    needs_transformers: ClassVar[bool] = True

    def __init__(self, device: str) -> None:
        transformers = import_transformers()
        network = transformers.Sam2Model.from_pretrained(
            self.settings["model"], use_safetensors=True
        )
        self._network = network.eval().to(device)
        self._device = torch.device(device)

    def propose(self, pixels: ImageArray) -> Proposals:
        lab = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2Lab), np.uint8)
        logits, qualities = self._segment(pixels, self._choose_points(lab))
        rows = [self._describe_mask(mask, lab) for mask in logits]
        proposals = Proposals(
            np.array([row[0] for row in rows], np.float32).reshape(-1, 4, 2),
            qualities * np.array([row[2] for row in rows], np.float32),
            np.array([row[1] for row in rows], bool),
        )
        return proposals.select_rows(suppress_overlaps(proposals.boxes, proposals.scores, 0.5))

    @staticmethod
    def estimate_confidence(scores: FloatArray) -> FloatArray:
        return 1 / (1 + (_MIDPOINT_SCORE / scores.clip(1e-3)) ** 6)

    def _choose_points(self, lab: ImageArray) -> FloatArray:
        """A grid, and the peaks of centre-surround contrast at each scale, as (n, 2) x and y."""
        steps = (np.arange(count := self.settings["grid_side"]) + 0.5) * INPUT_SIDE / count
        points = [np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)]
        for sigma in self.settings["blob_sigmas"]:
            side = round(INPUT_SIDE * 1.5 / sigma)
            small = resize_image(lab, side, side).astype(np.float32)
            inner, outer = (cv2.GaussianBlur(small, (0, 0), s) for s in (1.5, 4))
            contrast = np.linalg.norm(inner - outer, axis=2)
            ys, xs = np.nonzero(contrast >= cv2.dilate(contrast, _RING))
            best = np.argsort(-contrast[ys, xs])[: self.settings["points_per_sigma"]]
            points.append((np.column_stack([xs, ys])[best] + 0.5) * INPUT_SIDE / side)
        return np.concatenate(points).astype(np.float32)

    @torch.inference_mode()
    def _segment(self, pixels: ImageArray, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The logits of the best distinct masks, and each one's predicted IoU x stability."""
        device = self._device
        image = torch.from_numpy(resize_image(pixels, _SAM_SIDE, _SAM_SIDE)).to(device) / 255
        mean, std = map(image.new_tensor, (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))
        prompts = torch.from_numpy(points * _SAM_SIDE / INPUT_SIDE).to(device)[None, :, None]
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            embeddings = self._network.get_image_embeddings(
                ((image - mean) / std).permute(2, 0, 1)[None]
            )
            outputs = [
                self._network(image_embeddings=embeddings, input_points=part, multimask_output=True)
                for part in prompts.split(_PROMPTS_PER_BATCH, dim=1)
            ]
        logits = torch.cat([output.pred_masks.flatten(0, 2) for output in outputs])
        predicted_iou = torch.cat([output.iou_scores.flatten() for output in outputs]).float()
        core, extent = ((logits > level).sum(dim=(1, 2)) for level in (1, -1))
        qualities = predicted_iou * core / extent.clamp(min=1)
        boxes = _find_mask_boxes(logits > 0)
        is_inside = ((boxes > 0) & (boxes < logits.shape[-1])).all(dim=1)
        rows = torch.nonzero(is_inside & (core >= self.settings["min_mask_cells"]))[:, 0]
        rows = rows[nms(boxes[rows], qualities[rows], 0.7)[: self.settings["candidate_count"]]]
        return logits[rows].half().cpu().numpy(), qualities[rows].cpu().numpy()

    def _describe_mask(self, logits: FloatArray, lab: ImageArray) -> tuple[FloatArray, bool, float]:
        """Its polygon, whether that is oriented, and a factor for convexity, contrast and size."""
        x, y, width, height = cv2.boundingRect((logits > 0).astype(np.uint8))
        left, top = max(x - 2, 0), max(y - 2, 0)
        crop = logits[top : y + height + 2, left : x + width + 2].astype(np.float32)
        mask = (cv2.resize(crop, None, fx=_MASK_STRIDE, fy=_MASK_STRIDE) > 0).astype(np.uint8)
        outlines, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        outline = max(outlines, key=cv2.contourArea)
        hull, area = cv2.convexHull(outline), cv2.contourArea(outline)
        left, top = left * _MASK_STRIDE, top * _MASK_STRIDE
        colours = lab[top : top + mask.shape[0], left : left + mask.shape[1]]
        rim, ring = mask - cv2.erode(mask, _RING), cv2.dilate(mask, _RING) - mask
        contrast = np.linalg.norm(np.subtract(cv2.mean(colours, rim), cv2.mean(colours, ring)))
        convexity = area / max(cv2.contourArea(hull), 1)
        connectedness = min(1, area / (0.8 * mask.sum()))
        factor = connectedness * np.sqrt(
            convexity * min(1, contrast / self.settings["full_contrast"])
        )
        # Tiny regions get the most stable masks, and would otherwise dominate the ranking.
        factor *= np.clip(area / 900, 0.05, 6) ** self.settings["area_exponent"]
        polygon, is_oriented = fit_polygon(hull.astype(np.float32), margin=1)
        return polygon + np.array([left, top]) + 0.5, is_oriented, float(factor)


def _find_mask_boxes(masks: Tensor) -> Tensor:
    """(n, 4) x1, y1, x2, y2 of (n, side, side) masks."""
    profiles = torch.stack([masks.any(dim=1), masks.any(dim=2)], dim=1).float()
    ends = masks.shape[-1] - profiles.flip(-1).argmax(dim=-1)
    return torch.cat([profiles.argmax(dim=-1), ends], dim=1).float()
