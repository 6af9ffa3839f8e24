"""Parse a vocabulary export from any model."""

from codecs import BOM_UTF8
from collections.abc import Callable

import numpy as np
from pydantic import ValidationError

from hsgdet.graph_store.editing.export import ExportedAdapter, VocabularyExport
from hsgdet.graph_store.vocabulary.tree import EditError
from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.embeddings import CLIP_WIDTH
from hsgdet.model.errors import ModelError
from hsgdet.service.adapters.crops import validate_training_crop
from hsgdet.service.adapters.training import MAX_ADAPTED_CLASSES
from hsgdet.service.sightings.context_crops import validate_sighting
from hsgdet.service.sightings.embedder import SightingEmbedder


def read_export(
    content: bytes,
    files: ModelFiles,
    embed: SightingEmbedder,
    check_adapter: Callable[[Adapter], object],
) -> VocabularyExport:
    """Parse `content`. Raises EditError.

    With another fingerprint, its exemplars are embedded again, and its adapter is left out.

    Args:
        check_adapter: raises ModelError if the adapter does not fit the network.
    """
    try:
        export = VocabularyExport.model_validate_json(content.removeprefix(BOM_UTF8))
        for cluster in export.groups:
            for exemplar in cluster.exemplars:
                validate_sighting(exemplar)
            for crop in cluster.training_crops.values():
                validate_training_crop(crop)
        if export.adapter and export.fingerprint == files.fingerprint:
            _validate_adapter(export.adapter, check_adapter)
        if any(len(text.vector) != CLIP_WIDTH for text in export.texts):
            raise ValueError(f"each vector in texts must have length {CLIP_WIDTH}")
    except ValueError as error:
        raise EditError(
            f"not a vocabulary that this release can import: {_describe_error(error)}"
        ) from error
    if export.fingerprint != files.fingerprint:
        export.fingerprint, export.adapter = files.fingerprint, None
        for cluster in export.groups:
            cluster.exemplars = [embed(exemplar) for exemplar in cluster.exemplars]
    return export


def _validate_adapter(
    exported: ExportedAdapter, check_adapter: Callable[[Adapter], object]
) -> None:
    try:
        adapter = Adapter(exported.weights)
        if list(adapter.class_ids) != exported.class_ids:
            raise ValueError("the adapter's class_ids differ from those in its weights")
        if len(adapter.class_ids) > MAX_ADAPTED_CLASSES:
            raise ValueError(f"the adapter has over {MAX_ADAPTED_CLASSES} classes")
        limit = np.finfo(np.float16).max
        if not all((np.abs(tensor) <= limit).all() for tensor in adapter.load_tensors().values()):
            raise ValueError("the adapter's weights are not finite in half precision")
        check_adapter(adapter)
    except ModelError as error:
        raise ValueError(str(error)) from error


def _describe_error(error: ValueError) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
    return str(error)
