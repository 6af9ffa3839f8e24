"""`hsgdet detect`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, get_args

import typer

from hsgdet.service.cli.options import (
    BandsOption,
    CrsOption,
    DeviceOption,
    GsdOption,
    ModelOption,
    load_settings,
)
from hsgdet.service.cli.terminal import escape_unprintable
from hsgdet.service.options import DEFAULT_MIN_SCORE, DetectOptions
from hsgdet.service.schemas import Status


def detect_objects(
    paths: Annotated[
        list[str],
        typer.Argument(
            help="Images, VRTs, STAC files, URLs, and directories to search recursively."
        ),
    ],
    out: Annotated[
        Path,
        typer.Option(
            "--out",
            "-o",
            dir_okay=False,
            help=".gpkg, .geojson, .parquet, .json, .coco.json, .csv or .png",
        ),
    ],
    min_score: Annotated[float, typer.Option(min=0, max=1)] = DEFAULT_MIN_SCORE,
    label: Annotated[
        list[str] | None, typer.Option(help="Keep only this class and its descendants. Repeatable.")
    ] = None,
    status: Annotated[
        list[str] | None, typer.Option(help="Keep only known, discovered or unknown. Repeatable.")
    ] = None,
    area: Annotated[
        str | None, typer.Option(help="west,south,east,north in degrees, or a vector file.")
    ] = None,
    coco_ids: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="Ground truth whose ids .coco.json uses."),
    ] = None,
    mosaic: Annotated[bool, typer.Option(help="Search adjacent tiles as one scene.")] = True,
    bands: BandsOption = None,
    gsd: GsdOption = None,
    crs: CrsOption = None,
    learn: Annotated[
        bool, typer.Option("--learn", help="Discover classes, and store them in --data-dir.")
    ] = False,
    collection: Annotated[
        str | None, typer.Option(help="Also store the results in this collection of --data-dir.")
    ] = None,
    keep_imagery: Annotated[
        bool,
        typer.Option(help="Keep the pixels in --collection, for the map and for training."),
    ] = True,
    datetime: Annotated[
        str | None,
        typer.Option(
            help="When the imagery was taken: RFC 3339 or a date.", show_default="the file's own"
        ),
    ] = None,
    data_dir: Annotated[
        Path | None,
        typer.Option(help="Its discovered classes are detected.", show_default="hsgdet-data"),
    ] = None,
    model: ModelOption = None,
    device: DeviceOption = None,
) -> None:
    """Detect objects in files, with no server. Exits with 1 if any could not be fully read."""
    from hsgdet.model.imagery.area import parse_area
    from hsgdet.model.imagery.errors import AreaError
    from hsgdet.model.imagery.local_files import parse_crs
    from hsgdet.service.cli.batch_run import BatchRun, print_message
    from hsgdet.service.cli.detect_inputs import (
        plan_scenes,
        resolve_arguments,
        select_listed_sources,
    )
    from hsgdet.service.detection.filtering import UnknownLabelError, build_detection_filter
    from hsgdet.service.detection.pipeline import open_pipeline
    from hsgdet.service.detection.scene_detector import DetectionTask
    from hsgdet.service.output.coco_ids import CocoIds
    from hsgdet.service.output.formats import FORMATS, find_format
    from hsgdet.service.sources.resolver import SourceResolver
    from hsgdet.service.standalone import can_read_store
    from hsgdet.service.stores import lock_weights

    settings = load_settings(data_dir=data_dir, model=model, device=device)
    if invalid := sorted(set(status or ()) - set(get_args(Status))):
        message = f"{invalid[0]!r} is not one of {', '.join(get_args(Status))}"
        raise typer.BadParameter(message, param_hint="--status")
    options = DetectOptions(
        bands=bands,
        gsd=gsd,
        learn=learn,
        min_score=min_score,
        label=label or [],
        status=status or [],
        collection=collection,
        keep_imagery=keep_imagery,
        datetime=datetime,
    )
    if (format_ := find_format(out)) is None:
        raise typer.BadParameter(
            f"--out must end in {', '.join(f.extension for f in FORMATS.values())}"
        )
    writes_store = learn or collection is not None
    if data_dir and not (writes_store or data_dir.is_dir()):
        raise typer.BadParameter(f"--data-dir={data_dir} does not exist")
    if coco_ids and format_ is not FORMATS["coco"]:
        raise typer.BadParameter("--out must end in .coco.json", param_hint="--coco-ids")
    with _raise_usage_error("--coco-ids", ValueError):
        ground_truth_ids = CocoIds(coco_ids) if coco_ids else None
    with _raise_usage_error("--area", AreaError):
        parsed_area = parse_area(area) if area else None
    with _raise_usage_error("--crs", ValueError):
        parse_crs(crs)
    input_errors: list[Exception] = []

    def report_input_error(error: Exception) -> None:
        input_errors.append(error)
        print_message(f"error: {error}")

    with ExitStack() as stack:
        resolver = SourceResolver(crs, settings.max_scene_bytes, report_input_error)
        sources = resolve_arguments(paths, stack.enter_context(resolver))
        local_files = [s.content for s in sources if isinstance(s.content, Path)]
        if out.resolve() in {path.resolve() for path in (*map(Path, paths), *local_files)}:
            raise typer.BadParameter(f"{out} is one of the input images; choose another --out")
        if ground_truth_ids:
            sources = select_listed_sources(sources, ground_truth_ids)
        if not sources:
            raise typer.Exit(1) if input_errors else typer.BadParameter("found no image")
        # Ground truth has one box for each image that shows an object, so it gets no mosaic.
        plan = plan_scenes(sources, settings.max_scene_pixels, mosaic and not coco_ids)
        if format_.is_single_image and len(plan.scenes) > 1:
            raise typer.BadParameter(
                f"found {len(plan.scenes)} images; {format_.extension} cannot hold that many"
            )
        with _raise_usage_error("--area", AreaError):
            area_geometry = plan.project_area(parsed_area)

        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(stack.enter_context(TemporaryDirectory(dir=out.parent, prefix=".hsgdet-")))
        if writes_store:
            stack.enter_context(lock_weights(settings))
        elif not can_read_store(settings, _print_warning):
            settings = settings.with_embedded_store(scratch)
        pipeline = stack.enter_context(open_pipeline(settings))
        vocabulary = pipeline.resolve_vocabulary(options)
        with _raise_usage_error("--label", UnknownLabelError):
            build_detection_filter(options, vocabulary)
        class_names = [node.name for node in vocabulary.live_classes]
        if ground_truth_ids and (names := ground_truth_ids.list_unmatched_categories(class_names)):
            _print_warning(f"these categories of --coco-ids are not classes: {', '.join(names)}")
        task = DetectionTask(
            options,
            vocabulary,
            settings.max_scene_pixels,
            format_.needs_georeference,
            area_geometry,
            tolerate_read_errors=True,
        )
        run = BatchRun(pipeline, task, format_, scratch)
        run.process_scenes(plan.scenes)
        run.write_report(out, sources, ground_truth_ids)
        for name, count in run.counts.most_common():
            typer.echo(f"{count:8} {escape_unprintable(name)}")
        if learn:
            run.finish_learning()
        elif pending_count := pipeline.vocabulary_cache.training.count_classes("pending"):
            _print_warning(
                f"{pending_count} classes are not yet trained from their examples and reviews; "
                "a server's worker or `hsgdet vocabulary train` trains them"
            )
    raise typer.Exit(0 if run.is_complete and not input_errors else 1)


@contextmanager
def _raise_usage_error(name: str, error_type: type[Exception]) -> Iterator[None]:
    """Turn an `error_type` into a usage error of the option `name`."""
    try:
        yield
    except error_type as error:
        raise typer.BadParameter(str(error), param_hint=name) from error


def _print_warning(text: str) -> None:
    typer.echo(f"warning: {escape_unprintable(text)}", err=True)
