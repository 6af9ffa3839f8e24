"""Class-agnostic boxes from OWL-ViT: good on objects with a complex outline."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
from torchvision.ops import box_convert

from hsgdet.model.arrays import FloatArray, ImageArray
from hsgdet.model.boxes import boxes_to_polygons, clip_boxes, suppress_overlaps
from hsgdet.model.teachers.dependencies import import_transformers
from hsgdet.model.teachers.interface import INPUT_SIDE, Proposals

HUB_NAME = "google/owlvit-base-patch32"
_MIDPOINT_SCORE = 0.0055  # about half of the boxes with this score lie on an object
_REFERENCE_RANK = 8


def preprocess_owl_input(pixels: ImageArray) -> torch.Tensor:
    normalised = ((pixels / 255 - OPENAI_DATASET_MEAN) / OPENAI_DATASET_STD).astype(np.float32)
    return torch.from_numpy(normalised).permute(2, 0, 1)[None]


class OwlTeacher:
    settings: ClassVar[Mapping[str, Any]] = {
        "model": HUB_NAME,
        "prompts": ["object", "structure", "building", "vehicle"],
    }
    max_proposals: ClassVar[int] = 16
    needs_transformers: ClassVar[bool] = True

    def __init__(self, device: str) -> None:
        name, prompts = self.settings["model"], self.settings["prompts"]
        transformers = import_transformers()
        network = transformers.OwlViTForObjectDetection.from_pretrained(name, use_safetensors=True)
        self._network = network.eval().requires_grad_(False).to(device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokens = tokenizer(prompts, padding=True, return_tensors="pt")
        texts = network.owlvit.text_model(**tokens.to(device)).pooler_output
        self._prompt_embeddings = network.owlvit.text_projection(texts)[None]

    @torch.inference_mode()
    def propose(self, pixels: ImageArray) -> Proposals:
        network, prompts = self._network, self._prompt_embeddings
        feature_map = network.image_embedder(preprocess_owl_input(pixels).to(prompts.device))[0]
        features = feature_map.flatten(1, 2)
        scores = network.class_predictor(features, prompts)[0][0].amax(dim=1).sigmoid()
        corners = box_convert(network.box_predictor(features, feature_map)[0], "cxcywh", "xyxy")
        boxes = clip_boxes(corners.cpu().numpy() * INPUT_SIDE, INPUT_SIDE, INPUT_SIDE)
        proposals = Proposals(
            boxes_to_polygons(boxes), scores.cpu().numpy(), np.zeros(len(boxes), bool)
        )
        return proposals.select_rows(suppress_overlaps(boxes, proposals.scores, 0.3))

    @staticmethod
    def estimate_confidence(scores: FloatArray) -> FloatArray:
        """Calibrate partly by the ninth-best score, since scores vary most between images."""
        reference = scores[_REFERENCE_RANK] if len(scores) > _REFERENCE_RANK else _MIDPOINT_SCORE
        return 1 / (1 + _MIDPOINT_SCORE * reference / scores.clip(1e-6) ** 2)
