"""Run the teachers once per image, and cache their output on disk."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tqdm import tqdm

from hsgdet.model.arrays import FloatArray
from hsgdet.model.atomic_files import replace_atomically
from hsgdet.model.boxes import as_boxes
from hsgdet.model.clip.encoder import ClipModel
from hsgdet.model.config import TeacherName
from hsgdet.model.data.images import LabelledImage, read_display_size
from hsgdet.model.image_ops import crop_for_clip
from hsgdet.model.teachers.blobs import BlobTeacher
from hsgdet.model.teachers.dependencies import import_transformers
from hsgdet.model.teachers.interface import Proposals, Teacher
from hsgdet.model.teachers.mosaics import IMAGES_PER_MOSAIC, MAX_SMALL_SIDE, propose_in_mosaic
from hsgdet.model.teachers.mser import MserTeacher
from hsgdet.model.teachers.owl import OwlTeacher
from hsgdet.model.teachers.pseudo_boxes import merge_proposals
from hsgdet.model.teachers.sam import SamTeacher

TEACHERS: Mapping[TeacherName, type[Teacher]] = {
    "blob": BlobTeacher,
    "mser": MserTeacher,
    "owl": OwlTeacher,
    "sam": SamTeacher,
}
_EMBEDDED_LABEL_COUNT = 4
_CLIP_DIRECTORY = "clip-vit-b32"


@dataclass(frozen=True)
class TeacherTargets:
    """The teachers' training targets for one image."""

    proposals: Proposals
    """Scored by the confidence that each is an object."""
    regions: FloatArray
    """Upright boxes: every proposal that is not in `unembedded_count`, then any others."""
    region_embeddings: FloatArray
    """CLIP's embedding of each region's crop, not centred."""
    has_shapes: bool = True
    """Whether a proposal that is not oriented is trained as round, or only as an envelope."""
    unembedded_count: int = 0
    """This many of the last proposals have no region."""

    def append_unembedded(self, proposals: Proposals) -> "TeacherTargets":
        joined = Proposals._make(map(np.concatenate, zip(self.proposals, proposals, strict=True)))
        count = self.unembedded_count + len(proposals.scores)
        return replace(self, proposals=joined, unembedded_count=count)


def load_teacher_targets(
    images: Sequence[LabelledImage], names: Sequence[TeacherName], cache: Path, device: str
) -> list[TeacherTargets]:
    """Load targets, computing those not in `cache`. An interrupt loses at most one pass."""
    image_proposals = load_teacher_proposals(images, names, cache, device)
    targets, load_clip = [], functools.cache(lambda: ClipModel(device=device))
    for image, proposals in zip(tqdm(images, desc="CLIP"), image_proposals, strict=True):
        digest = compute_digest(image.path.read_bytes())
        regions = np.concatenate([proposals.boxes, _draw_other_regions(image, int(digest, 16))])
        embeddings = _embed_regions(image, regions, cache / _CLIP_DIRECTORY / digest, load_clip)
        targets.append(TeacherTargets(proposals, regions, embeddings))
    return targets


def load_teacher_proposals(
    images: Sequence[LabelledImage], names: Sequence[TeacherName], cache: Path, device: str
) -> list[Proposals]:
    """Return each image's merged proposals, scored by confidence."""
    digests = [compute_digest(image.path.read_bytes()) for image in images]
    images_by_digest = {d: i for d, i in zip(digests, images, strict=True) if not i.is_background}
    directories = {name: get_cache_directory(cache, name) for name in names}
    uncached = {
        name: {
            directory / d: i for d, i in images_by_digest.items() if not (directory / d).exists()
        }
        for name, directory in directories.items()
    }
    if any(uncached[name] and TEACHERS[name].needs_transformers for name in names):
        import_transformers()  # fail before any teacher runs
    for name, missing in uncached.items():
        if missing:
            _write_proposals(TEACHERS[name](device), missing)

    merged = []
    for image, digest in zip(images, digests, strict=True):
        scored = []
        for name in () if image.is_background else names:
            raw_proposals = Proposals(**load_file(directories[name] / digest))
            scored.append(
                raw_proposals._replace(
                    scores=TEACHERS[name].estimate_confidence(raw_proposals.scores)
                )
            )
        merged.append(merge_proposals(scored))
    return merged


def get_cache_directory(cache: Path, name: TeacherName) -> Path:
    teacher = TEACHERS[name]
    settings = json.dumps([teacher.settings, teacher.max_proposals, MAX_SMALL_SIDE], sort_keys=True)
    return cache / f"{name}-{compute_digest(settings.encode())}"


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _write_proposals(teacher: Teacher, images: Mapping[Path, LabelledImage]) -> None:
    """`images` maps each cache file to its image."""
    is_small = {f: max(read_display_size(i.path)) <= MAX_SMALL_SIDE for f, i in images.items()}
    small = [file for file in images if is_small[file]]
    # Striding spreads each directory over many mosaics, so similar scenes are not adjacent.
    mosaic_count = -(-len(small) // IMAGES_PER_MOSAIC)
    groups = [small[start::mosaic_count] for start in range(mosaic_count)]
    groups += [[file] for file in images if not is_small[file]]
    for files in tqdm(groups, desc=type(teacher).__name__):
        image_proposals = propose_in_mosaic(teacher, [images[file].read_pixels() for file in files])
        for file, proposals in zip(files, image_proposals, strict=True):
            save_arrays(file, proposals._asdict())


def _embed_regions(
    image: LabelledImage, regions: FloatArray, file: Path, load_clip: Callable[[], ClipModel]
) -> FloatArray:
    """Cache embeddings by region, so a run with other hidden classes embeds only new ones."""
    cached = load_file(file) if file.exists() else {}
    embeddings_by_box = dict(
        zip(map(tuple, cached.get("regions", [])), cached.get("embeddings", []), strict=True)
    )
    if uncached_boxes := [box for box in map(tuple, regions) if box not in embeddings_by_box]:
        pixels = image.read_pixels()
        embeddings = load_clip().embed_images(
            [crop_for_clip(pixels, np.array(box)) for box in uncached_boxes]
        )
        embeddings_by_box.update(zip(uncached_boxes, embeddings.astype(np.float16), strict=True))
        arrays = {
            "regions": as_boxes([*embeddings_by_box]),
            "embeddings": np.stack([*embeddings_by_box.values()]),
        }
        save_arrays(file, arrays)
    return np.stack([embeddings_by_box[box] for box in map(tuple, regions)])


def _draw_other_regions(image: LabelledImage, seed: int) -> FloatArray:
    """Sample up to `_EMBEDDED_LABEL_COUNT` labels and one random patch, usually background."""
    rng = np.random.default_rng(seed)
    limits = np.array(read_display_size(image.path))
    size = np.minimum(np.exp(rng.uniform(np.log(32), np.log(200))), limits)
    corner = rng.uniform(0, limits - size)
    labelled = rng.permutation(image.boxes)[:_EMBEDDED_LABEL_COUNT]
    return np.concatenate([labelled, as_boxes([*corner, *(corner + size)]).round()])


def save_arrays(file: Path, arrays: Mapping[str, FloatArray]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(file) as partial:
        save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, partial)
