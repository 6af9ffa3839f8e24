"""Use the base model as a teacher: cheap self-distillation against forgetting."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from tqdm import tqdm

from hsgdet.model.arrays import FloatArray, ImageArray
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.boxes import suppress_overlaps
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.embeddings import get_semantic_embedding
from hsgdet.model.image_ops import pad_to_multiple
from hsgdet.model.runtime.torch_runtime import TorchRuntime
from hsgdet.model.teachers.cache import TeacherTargets, compute_digest, save_arrays
from hsgdet.model.teachers.interface import Proposals

_MAX_PROPOSALS = 80
_MAX_IOU = 0.4
_FULL_CONFIDENCE_OBJECTNESS = 0.8


def load_base_model_targets(
    images: Sequence[LabelledImage], files: ModelFiles, cache: Path, device: str
) -> list[TeacherTargets]:
    """Return the base model's boxes and semantic embeddings, in place of teachers' and CLIP's."""
    settings = f"{files.fingerprint} {_MAX_PROPOSALS} {_MAX_IOU}"
    directory = cache / f"base-{compute_digest(settings.encode())}"
    runtime = TorchRuntime(files, "cuda" if device == "cuda" else "cpu")
    image_mean, targets = files.load_tensor("image_mean"), []
    for image in tqdm(images, desc=files.model_id):
        file = directory / compute_digest(image.path.read_bytes())
        if not file.exists():
            pixels = pad_to_multiple(image.read_pixels(), files.config.side_multiple)
            save_arrays(file, _detect_objects(runtime, pixels))
        arrays = load_file(file)
        confidence = (arrays["objectness"] / _FULL_CONFIDENCE_OBJECTNESS).clip(max=1)
        confidence *= not image.is_background
        is_oriented = np.full(len(confidence), files.config.has_refinement_heads)
        proposals = Proposals(arrays["polygons"], confidence, is_oriented)
        embeddings = (arrays["embeddings"] + image_mean).astype(np.float16)
        targets.append(TeacherTargets(proposals, proposals.boxes, embeddings, has_shapes=False))
    return targets


def _detect_objects(runtime: TorchRuntime, pixels: ImageArray) -> dict[str, FloatArray]:
    [outputs] = runtime.run(pixels[None])
    rows = suppress_overlaps(outputs.boxes, outputs.objectness, _MAX_IOU)[:_MAX_PROPOSALS]
    return {
        "polygons": outputs.polygons[rows],
        "objectness": outputs.objectness[rows],
        "embeddings": get_semantic_embedding(outputs.embeddings[rows]).astype(np.float16),
    }
