"""Build the initial network and the training examples from a training config."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from hsgdet.model.arrays import IntArray
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.attributes import select_attributes
from hsgdet.model.boxes import compute_pairwise_iou, polygons_to_boxes
from hsgdet.model.clip.encoder import ClipModel
from hsgdet.model.config import ModelConfig
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.data.tiles import tile_large_images
from hsgdet.model.embeddings import centre_embeddings
from hsgdet.model.lexicon.lexicon import Lexicon
from hsgdet.model.lexicon.prompts import embed_names
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.model.taxonomy import ROOT, Taxonomy
from hsgdet.model.teachers.base_model import load_base_model_targets
from hsgdet.model.teachers.cache import TeacherTargets, load_teacher_proposals, load_teacher_targets
from hsgdet.model.training.batch import PSEUDO_BOX, Example
from hsgdet.model.training.config import TrainingConfig
from hsgdet.model.training.examples import ExampleBuilder, find_round_classes
from hsgdet.model.training.retention import build_class_precedence, find_retained_classes
from hsgdet.model.training.weight_transfer import TRUNK_PREFIXES, transfer_weights

TILE_DIRECTORY_NAME = "tiles"


class PreparedRun(NamedTuple):
    network: HSGDet
    examples: list[Example]
    retained_classes: tuple[str, ...]
    source_paths: list[Path]
    """The images as given, before large ones were tiled."""


def prepare_training(
    training_config: TrainingConfig,
    teacher_cache: Path,
    device: str,
    taxonomy: Taxonomy | None = None,
    lexicon: Lexicon | None = None,
) -> PreparedRun:
    """Build the network and its examples. A resumed run passes its `taxonomy` and `lexicon`."""
    lexicon = lexicon or training_config.load_lexicon()
    base_network = (
        HSGDet.load(ModelFiles.find(training_config.start)) if training_config.start else None
    )
    old_classes = base_network.config.taxonomy.classes if base_network else []
    images = training_config.load_images([*old_classes, *(word.name for word in lexicon.words)])
    paths = [lexicon.get_path(name) for name in training_config.select_classes(images, old_classes)]
    paths = [(ROOT, path[-1]) for path in paths] if "dhga" in training_config.without else paths
    taxonomy = taxonomy or Taxonomy.from_paths(paths)
    images = training_config.select_replay_images(images, old_classes)
    source_paths = [image.path for image in images]
    images = tile_large_images(images, teacher_cache / TILE_DIRECTORY_NAME)
    teacher_images = [image for image in images if training_config.is_shown_to_teachers(image)]
    teacher_targets = _load_targets(training_config, teacher_images, teacher_cache, device)
    targets = dict(zip(map(id, teacher_images), teacher_targets, strict=True))

    base = (
        base_network.config
        if base_network
        else ModelConfig(taxonomy=taxonomy, encoder=training_config.encoder)
    )
    retained = () if training_config.new_decoder else find_retained_classes(images, old_classes)
    replaced_fields = {"format", "taxonomy", "without", "stem", "queries", "class_precedence"}
    config = ModelConfig(
        **base.model_dump(exclude=replaced_fields),
        class_precedence=build_class_precedence(base, taxonomy.classes, retained),
        stem=training_config.stem or base.stem,
        taxonomy=taxonomy,
        without=training_config.without,
    )
    torch.manual_seed(training_config.seed)  # here, since loading a teacher uses the RNG
    network = HSGDet(config, pretrained=base_network is None)
    text = centre_embeddings(embed_names(ClipModel(), taxonomy.names), lexicon.text_mean)
    network.graph.text.copy_(torch.from_numpy(text))
    if base_network:
        transfer_weights(network, base_network, trunk_only=training_config.new_decoder)
    else:
        region_embeddings = np.concatenate(
            [image_targets.region_embeddings for image_targets in teacher_targets]
        )
        network.image_mean.copy_(torch.from_numpy(region_embeddings.mean(0, np.float32)))
    if training_config.new_decoder:
        for name, parameter in network.named_parameters():
            parameter.requires_grad_(not name.startswith(TRUNK_PREFIXES))

    image_mean, round_classes = network.image_mean.numpy(), find_round_classes(images)
    builder = ExampleBuilder(taxonomy.classes, round_classes, image_mean, lexicon)
    examples = [builder.build(image, targets.get(id(image))) for image in images]
    network.config = config.model_copy(
        update={"attributes": _select_example_attributes(examples, lexicon)}
    )
    return PreparedRun(network, examples, retained, source_paths)


def _load_targets(
    training_config: TrainingConfig, images: list[LabelledImage], cache: Path, device: str
) -> list[TeacherTargets]:
    """The base model replaces CLIP, so the other teachers then add only boxes."""
    names = [name for name in training_config.teachers if name != "base"]
    if "base" not in training_config.teachers:
        return load_teacher_targets(images, names, cache, device)
    proposals = load_teacher_proposals(images, names, cache, device)
    files = ModelFiles.find(str(training_config.start))
    base_targets = load_base_model_targets(images, files, cache, device)
    return list(map(TeacherTargets.append_unembedded, base_targets, proposals))


def _select_example_attributes(examples: list[Example], lexicon: Lexicon) -> tuple[str, ...]:
    """Run VSAS on CLIP's region embeddings, which are CR2T's distillation targets."""
    embeddings = np.concatenate([example.embeddings for example in examples]).astype(np.float32)
    classes = np.concatenate([_find_region_classes(example) for example in examples])
    labelled = [embeddings[classes == index] for index in np.unique(classes[classes >= 0])]
    others = embeddings[classes < 0]
    rows = select_attributes(lexicon.attribute_embeddings, labelled, others)
    return tuple(lexicon.attributes[row] for row in rows)


def _find_region_classes(example: Example) -> IntArray:
    """The class of the label that each region is, or a negative number."""
    overlaps = compute_pairwise_iou(*map(polygons_to_boxes, (example.regions, example.polygons)))
    return np.where(overlaps > 0.9, example.classes, PSEUDO_BOX).max(axis=1, initial=PSEUDO_BOX)
