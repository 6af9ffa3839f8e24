"""Average precision by class, as `hsgdet eval` and the HTTP benchmark report it."""

from collections.abc import Collection, Mapping, Sequence
from statistics import fmean

from pydantic import BaseModel

from hsgdet.model.data.images import LabelledImage
from hsgdet.model.metrics import (
    Ranking,
    ScoredBoxes,
    compute_average_precision,
    compute_voc07_average_precision,
    rank_classes,
)


class AveragePrecisions(BaseModel):
    map50: float | None
    """The mean of `ap50` over the classes that are not hidden."""
    voc07_map50: float | None
    """The same mean of 11-point AP, which DOTA's evaluation reports."""
    ap50: dict[str, float]
    """All-point interpolated AP by class."""


class KnownScores(AveragePrecisions):
    """The inherited fields are for axis-aligned boxes."""

    oriented: AveragePrecisions | None
    """By polygon IoU and DOTA's matching rule, if the labels are oriented."""


def score_known_classes(
    images: Sequence[LabelledImage],
    predictions: Sequence[ScoredBoxes],
    hidden: Collection[str] = (),
) -> KnownScores:
    upright, oriented = _summarise_rankings(rank_classes(images, predictions), hidden), None
    if any(image.is_oriented for image in images):
        oriented = _summarise_rankings(rank_classes(images, predictions, oriented=True), hidden)
    return KnownScores(**upright.model_dump(), oriented=oriented)


def _summarise_rankings(
    rankings: Mapping[str, Ranking], hidden: Collection[str]
) -> AveragePrecisions:
    curves = {name: (r.scores, r.hits, r.object_count) for name, r in rankings.items()}
    ap50 = {name: compute_average_precision(*curve) for name, curve in curves.items()}
    if not (names := [name for name in curves if name not in hidden]):
        return AveragePrecisions(map50=None, voc07_map50=None, ap50=ap50)
    return AveragePrecisions(
        map50=fmean(ap50[name] for name in names),
        voc07_map50=fmean(compute_voc07_average_precision(*curves[name]) for name in names),
        ap50=ap50,
    )
