"""Present stored detections as a `Report`, for the output writers."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from hsgdet.graph_store.catalog.records import StoredImage
from hsgdet.graph_store.catalog.selection import Selection
from hsgdet.model.imagery.errors import NotGeoreferencedError
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.service.catalog.schemas import STORED_COLUMNS, CatalogImage, StoredDetection
from hsgdet.service.catalog.view import CatalogView, format_time
from hsgdet.service.output.formats import OutputFormat
from hsgdet.service.output.report import ImageReport, Report


def build_selection_report(
    view: CatalogView, selection: Selection, format_: OutputFormat
) -> Report:
    """The report reads its detections lazily, so `view` must stay open until it is written."""

    def iter_detections(batches: Iterator[np.ndarray]) -> Iterator[StoredDetection]:
        for rows in batches:
            yield from view.build_detections(rows)

    by_image = view.reader.iter_detections_by_image(selection)
    report = build_report(view, {id_: iter_detections(batches) for id_, batches in by_image})
    if format_.needs_georeference and report.images:
        coverage = view.reader.read_coverage(selection)
        if all(image.west is None for image in coverage):
            raise NotGeoreferencedError
    return report


def build_report(
    view: CatalogView,
    detections_by_image: Mapping[int, Iterable[StoredDetection]],
    extra_columns: Mapping[str, type] = STORED_COLUMNS,
) -> Report:
    images = view.reader.read_images(list(detections_by_image))
    return Report(
        ", ".join(sorted({image.model for image in images.values()})),
        view.vocabulary.version,
        ReadOptions(),
        [
            ImageReport(None, describe_image(images[image_id]), detections)
            for image_id, detections in detections_by_image.items()
        ],
        extra_columns,
    )


def describe_image(image: StoredImage) -> CatalogImage:
    return CatalogImage(
        **image.summary,
        image_id=image.id,
        datetime=format_time(image.acquired_at),
        model=image.model,
        searched_area_m2=image.searched_area_m2 and round(image.searched_area_m2, 1),
    )
