"""Add a class from its name or from a few boxes. Prototypes detect it until it is trained."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

from hsgdet.graph_store.editing.editor import EditResult, VocabularyEditor
from hsgdet.graph_store.sightings.sighting import Sighting
from hsgdet.graph_store.vocabulary.box_fit import compute_box_size
from hsgdet.graph_store.vocabulary.tree import EditError, clean_name
from hsgdet.model.arrays import FloatArray
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.boxes import clip_boxes, compute_box_sizes
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.imagery.source import ImageSource
from hsgdet.service.adapters.crops import encode_training_crop
from hsgdet.service.inference.text_encoder import embed_name
from hsgdet.service.options import MAX_SQL_INTEGER
from hsgdet.service.sightings.embedder import SightingEmbedder
from hsgdet.service.sightings.selection import compute_locations, make_sighting

MAX_EXAMPLES = 64
MIN_EXAMPLE_SIDE = 6
_NUMBER = r" *-?[0-9]{1,7}(\.[0-9]+)? *"
_BoxText = Annotated[str, Field(pattern=f"^([0-9]{{1,3}}:)?({_NUMBER},){{3}}{_NUMBER}$")]


class NewClass(BaseModel, extra="forbid"):
    name: str
    parent_id: int | None = Field(
        None, ge=1, le=MAX_SQL_INTEGER, description="The default follows the lexicon"
    )


class TeachOptions(NewClass, ReadOptions):
    box: list[_BoxText] = Field(
        min_length=1,
        max_length=MAX_EXAMPLES,
        description="x1,y1,x2,y2 in pixels; with several images, 2:x1,y1,x2,y2 is on the second",
    )


def add_class_by_name(editor: VocabularyEditor, files: ModelFiles, new: NewClass) -> EditResult:
    name, lexicon = clean_name(new.name), files.lexicon
    if unchanged := editor.find_trained_class_result(name):
        return unchanged
    # "rusty cargo ship" gets the parent of its longest lexicon suffix, "cargo ship".
    words = name.casefold().split()
    suffixes = (" ".join(words[start:]) for start in range(len(words)))
    path = lexicon.get_path(next((word for word in suffixes if word in lexicon.word_indices), name))
    parent_id = new.parent_id or editor.store.load_latest(
        editor.cached_vocabulary
    ).find_deepest_seed_id(path)
    return editor.add_text_class(name, parent_id, embed_name(lexicon, name))


def teach_from_boxes(
    editor: VocabularyEditor,
    files: ModelFiles,
    embed: SightingEmbedder,
    teach_options: TeachOptions,
    sources: Sequence[ImageSource],
    max_pixels: int,
) -> EditResult:
    name, vocabulary = clean_name(teach_options.name), editor.store.load_latest()
    trained = files.config.taxonomy.classes
    path = [word for word in files.lexicon.get_path(name.casefold()) if word not in trained]
    parent_id = teach_options.parent_id or vocabulary.find_deepest_seed_id(path)
    examples: dict[int, Sighting] = {}
    crops = {}
    for source, boxes in zip(
        sources, _parse_boxes_by_image(teach_options.box, len(sources)), strict=True
    ):
        with source.open(teach_options, max_pixels) as scene:
            for box in boxes:
                inside = clip_boxes(box, scene.width, scene.height)
                if (compute_box_sizes(inside) * scene.scale).min() < MIN_EXAMPLE_SIDE:
                    raise EditError(
                        f"box {','.join(f'{x:g}' for x in box)} is not x1,y1,x2,y2 with at least "
                        f"{MIN_EXAMPLE_SIDE} px a side inside the "
                        f"{scene.width} x {scene.height} image"
                    )
                [location] = compute_locations(scene, inside[None])
                example = make_sighting(scene, source, inside, location, 1, vocabulary.root_id, b"")
                examples[example.id] = embed(
                    example.model_copy(update={"found_size": compute_box_size(inside)})
                )
                crops[example.id] = encode_training_crop(scene, inside)
    return editor.find_trained_class_result(name) or editor.teach_class(
        name, parent_id, list(examples.values()), files.fingerprint, crops
    )


def _parse_boxes_by_image(texts: Sequence[str], images: int) -> list[list[FloatArray]]:
    boxes: list[list[FloatArray]] = [[] for _ in range(images)]
    for text in texts:
        number, _, corners = text.rpartition(":")
        if not 1 <= int(number or images == 1) <= images:
            raise EditError(f"box {text}: start it with its image's number, 1: to {images}:")
        boxes[int(number or 1) - 1].append(np.array(corners.split(","), dtype=float))
    return boxes
