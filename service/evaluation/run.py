"""Score a model on labelled images."""

from collections.abc import Sequence

from pydantic import BaseModel
from tqdm import tqdm

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.imagery.local_files import make_local_source
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.metrics import list_scored_classes
from hsgdet.model.postprocess import OutputDecoder, decode_proposals
from hsgdet.service.evaluation.detection import (
    OpenWorldScores,
    ScoreAccumulator,
    extract_known_predictions,
)
from hsgdet.service.evaluation.discovery import DiscoveryScores, score_discovery
from hsgdet.service.evaluation.precision import KnownScores, score_known_classes
from hsgdet.service.evaluation.shared_scan import scan_with_decoders
from hsgdet.service.evaluation.streaming import DiscoveryResult
from hsgdet.service.inference.batcher import Batcher


class Scores(BaseModel):
    model: str
    images: int
    decoder: KnownScores
    dense_head: KnownScores
    open_world: OpenWorldScores | None
    discovery: DiscoveryScores | None


def evaluate_model(
    files: ModelFiles,
    batcher: Batcher,
    output_decoder: OutputDecoder,
    images: Sequence[LabelledImage],
    max_pixels: int,
    discovery: DiscoveryResult | None = None,
) -> Scores:
    """The classes that the images label and the model lacks are the hidden ones.

    The runtime of `batcher` must return the dense head's outputs too.
    """
    hidden = [
        name for name in list_scored_classes(images) if name not in files.config.taxonomy.classes
    ]
    served, proposed, discovered = ScoreAccumulator(files, hidden), [], []
    for image in tqdm(images, "scoring"):
        with make_local_source(image.path, None).open(ReadOptions(), max_pixels) as scene:
            predictions, proposals = scan_with_decoders(
                scene, batcher, files.config, [output_decoder, decode_proposals]
            )
        served.add_image(image, predictions)
        proposed.append(extract_known_predictions(proposals, files))
        if discovery:
            image_size = scene.width, scene.height
            discovered.append(discovery.extract_discovered_boxes(predictions, files, image_size))
    return Scores(
        model=files.model_id,
        images=len(images),
        decoder=served.compute_known_scores(),
        dense_head=score_known_classes(images, proposed, hidden),
        open_world=served.compute_open_world_scores() if hidden else None,
        discovery=score_discovery(
            discovery.classes, discovery.streamed_count, images, discovered, hidden, files.lexicon
        )
        if discovery
        else None,
    )
