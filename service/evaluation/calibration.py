"""Fit a model's thresholds on labelled images, over all hidden classes at once."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from tqdm import tqdm

from hsgdet.model import open_world_metrics
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.boxes import scale_boxes
from hsgdet.model.data.images import DataError, LabelledImage
from hsgdet.model.imagery.local_files import make_local_source
from hsgdet.model.imagery.options import ReadOptions
from hsgdet.model.metrics import (
    ScoredBoxes,
    compute_class_average_precisions,
    rank_class,
    rank_classes,
)
from hsgdet.model.postprocess import build_output_decoder
from hsgdet.model.thresholds import Thresholds
from hsgdet.service.evaluation.detection import extract_known_predictions
from hsgdet.service.evaluation.shared_scan import scan_with_decoders
from hsgdet.service.inference.batcher import Batcher
from hsgdet.service.options import DEFAULT_MIN_SCORE

_CANDIDATES = {
    "unknown_threshold": (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95),
    "unknown_growth": (0.7, 0.8, 0.9, 1.0, 1.1, 1.2, 1.3, 1.4, 1.6, 1.8),
    "hauf_weight": (0.0, 0.25, 0.5, 0.75, 1.0),
}
_MIN_OBJECTS = 15
_OBJECTIVE_TOLERANCE = 0.005  # under the sampling noise of a few hundred images
_MEDIAN_UNKNOWN_SCORE = 0.5
_MIN_SCORE_CANDIDATES = np.arange(0.025, 0.99, 0.025)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Trial:
    """The predictions for each image under one set of thresholds."""

    known: list[ScoredBoxes]
    unknown: list[ScoredBoxes]

    def scale_unknown_boxes(self, factor: float) -> "_Trial":
        scaled = [rows._replace(boxes=scale_boxes(rows.boxes, factor)) for rows in self.unknown]
        return replace(self, unknown=scaled)


def calibrate_thresholds(
    files: ModelFiles, batcher: Batcher, images: Sequence[LabelledImage], max_pixels: int
) -> Thresholds:
    """Raises DataError if no labelled class has enough objects.

    Labelled classes that the model lacks are the hidden ones. Without any, only
    `known_logit_offset` is fitted.
    """
    counts = Counter(name for image in images for name in image.labels)
    names = sorted(name for name, count in counts.items() if count >= _MIN_OBJECTS)
    if not names:
        raise DataError(f"no class has {_MIN_OBJECTS} labelled objects to calibrate on")
    trained = [name for name in names if name in files.config.taxonomy.classes]
    hidden = [name for name in names if name not in trained]
    base = files.config.thresholds.model_copy(update={"known_logit_offset": 0})
    # Each threshold is varied alone, so that one forward pass per slice serves every trial.
    variants = {
        name: [base.model_copy(update={name: value}) for value in {*values, getattr(base, name)}]
        for name, values in (_CANDIDATES.items() if hidden else ())
    }
    # Growth only scales unknown boxes, so its variants share the merged predictions of `base`.
    decoded = {base, *(v for name in variants if name != "unknown_growth" for v in variants[name])}
    trials = _run_trials(files, batcher, images, list(decoded), max_pixels)

    best = base
    for name, candidates in variants.items():
        objectives = {}
        for variant in candidates:
            factor = variant.unknown_growth / base.unknown_growth
            trial = trials.get(variant) or trials[base].scale_unknown_boxes(factor)
            objectives[getattr(variant, name)] = _compute_objective(images, trial, trained, hidden)
        scores = (f"{value:g} scores {objectives[value]:.3f}" for value in sorted(objectives))
        log.info("%s: %s", name, ", ".join(scores))
        best = best.model_copy(update={name: choose_value(objectives, getattr(base, name))})
    trial = trials.get(best) or _run_trials(files, batcher, images, [best], max_pixels)[best]
    return best.model_copy(
        update={
            "known_logit_offset": _fit_logit_offset(images, trial.known, trained)
            if trained
            else files.config.thresholds.known_logit_offset,
            "unknown_gain": round(best.unknown_gain * _fit_gain(images, trial.unknown, hidden), 3),
        }
    )


def choose_value(objectives: Mapping[float, float], current_value: float) -> float:
    """Return the value nearest to `current_value` whose objective is nearly the highest."""
    min_objective = max(objectives.values()) - _OBJECTIVE_TOLERANCE
    values = [value for value, objective in objectives.items() if objective >= min_objective]
    return min(values, key=lambda value: abs(value - current_value))


def _run_trials(
    files: ModelFiles,
    batcher: Batcher,
    images: Sequence[LabelledImage],
    variants: Sequence[Thresholds],
    max_pixels: int,
) -> dict[Thresholds, _Trial]:
    trials = {thresholds: _Trial([], []) for thresholds in variants}
    configs = [files.config.model_copy(update={"thresholds": t}) for t in trials]
    decoders = [
        build_output_decoder(replace(files, config=config), "hauf-objectness", "vsas")
        for config in configs
    ]
    for image in tqdm(images, "calibrating"):
        with make_local_source(image.path, None).open(ReadOptions(), max_pixels) as scene:
            results = scan_with_decoders(scene, batcher, files.config, decoders)
        for trial, predictions in zip(trials.values(), results, strict=True):
            unknown = predictions[~predictions.is_known]
            labels = [open_world_metrics.UNKNOWN_LABEL] * len(unknown)
            trial.known.append(extract_known_predictions(predictions, files))
            trial.unknown.append(ScoredBoxes(unknown.boxes, unknown.scores, labels))
    return trials


def _compute_objective(
    images: Sequence[LabelledImage], trial: _Trial, trained: list[str], hidden: list[str]
) -> float:
    """Known mAP50, plus the mean over hidden classes of unknown recall and unknown AP50."""
    precisions = compute_class_average_precisions(images, trial.known)
    known = fmean([precisions[name] for name in trained if name in precisions] or [0])
    unknown = []
    for name in hidden:
        labelled, predictions = _select_class(images, trial.unknown, name)
        unknown.append(
            open_world_metrics.compute_tile_recall(
                labelled, predictions, [open_world_metrics.UNKNOWN_LABEL]
            )
        )
        unknown.append(
            open_world_metrics.compute_unknown_precision(
                labelled, predictions, [open_world_metrics.UNKNOWN_LABEL]
            )
        )
    return known + fmean(unknown)


def _select_class(
    images: Sequence[LabelledImage], unknown: Sequence[ScoredBoxes], name: str
) -> tuple[list[LabelledImage], list[ScoredBoxes]]:
    """The images that hold the class, with only its labels, as unknown; and their predictions."""
    rows = [row for row, image in enumerate(images) if name in image.labels]
    return open_world_metrics.relabel_as_unknown([images[r] for r in rows], [name]), [
        unknown[r] for r in rows
    ]


def _fit_logit_offset(
    images: Sequence[LabelledImage], known: Sequence[ScoredBoxes], trained: list[str]
) -> float:
    """Moves the score with the best mean F1 over the classes to `DEFAULT_MIN_SCORE`."""
    rankings = [
        r for name, r in rank_classes(images, known).items() if name in trained and r.object_count
    ]

    def compute_f1(score: float) -> float:
        kept = [(r.hits[r.scores >= score], r.object_count) for r in rankings]
        return sum(2 * hits.sum() / (len(hits) + objects) for hits, objects in kept)

    candidates = sorted(_MIN_SCORE_CANDIDATES, key=lambda score: abs(score - DEFAULT_MIN_SCORE))
    best_score = max(candidates, key=compute_f1)
    scores = np.array([DEFAULT_MIN_SCORE, best_score])
    expected, actual = np.log(scores / (1 - scores))
    return round(float(expected - actual), 3)


def _fit_gain(
    images: Sequence[LabelledImage], unknown: Sequence[ScoredBoxes], hidden: list[str]
) -> float:
    """The factor at which a typical detected hidden object scores `_MEDIAN_UNKNOWN_SCORE`."""
    rankings = [
        rank_class(*_select_class(images, unknown, n), open_world_metrics.UNKNOWN_LABEL)
        for n in hidden
    ]
    medians = [np.median(r.scores[r.hits]) for r in rankings if r.hits.any()]
    if not medians:
        return 1
    return float(np.arctanh(_MEDIAN_UNKNOWN_SCORE) / np.arctanh(np.median(medians)))
