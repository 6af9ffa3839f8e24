"""Turn the arguments of `hsgdet detect` into scenes, and report what is left out."""

from pathlib import Path

import typer

from hsgdet.model.imagery.local_files import format_path, list_images
from hsgdet.model.imagery.mosaic import MosaicSource, SearchPlan, plan_mosaics
from hsgdet.model.imagery.source import ImageSource, SceneSource
from hsgdet.service.cli.batch_run import print_message
from hsgdet.service.output.coco_ids import CocoIds
from hsgdet.service.sources.resolver import SourceResolver


def resolve_arguments(arguments: list[str], resolver: SourceResolver) -> list[ImageSource]:
    """Return the local images in the order given, then those at URLs."""
    urls = [argument for argument in dict.fromkeys(arguments) if "://" in argument]
    listing = list_images(Path(argument) for argument in arguments if "://" not in argument)
    for path, reason in listing.skipped.items():
        print_message(f"not searched: {format_path(path)}: {reason}")
    locations: list[Path | str] = [*listing.images, *urls]
    return [source for location in locations for source in resolver.resolve(location)]


def select_listed_sources(sources: list[ImageSource], coco_ids: CocoIds) -> list[ImageSource]:
    """Keep the images that the ground truth lists, since pycocotools rejects any other id."""
    sources_by_id: dict[object, ImageSource] = {}
    for source in sources:
        if (image_id := coco_ids.find_image_id(source.name)) is None:
            print_message(f"not searched: {source.name}: --coco-ids has no single such file_name")
        elif (other := sources_by_id.setdefault(image_id, source)) is not source:
            message = f"{other.name} and {source.name} both match image {image_id}"
            raise typer.BadParameter(message, param_hint="--coco-ids")
    return list(sources_by_id.values())


def plan_scenes(sources: list[ImageSource], max_pixels: int, joins_tiles: bool) -> SearchPlan:
    plan = plan_mosaics(sources, max_pixels)
    if not joins_tiles:
        return plan._replace(scenes=list[SceneSource](sources))
    for scene in plan.scenes:
        if isinstance(scene, MosaicSource):
            print_message(f"adjacent tiles are searched as one {scene.name}")
    for separation in plan.separations:
        print_message(f"searched separately: {separation}")
    return plan
