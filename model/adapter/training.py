"""Train one adapter for all adapted classes, from a few annotations, in a fixed amount of work."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from hsgdet.model.adapter.calibration import (
    PARTIAL_LABEL_OFFSET,
    compute_appearance_logits,
    fit_appearance_weights,
    fit_exemplars,
    mark_errors,
)
from hsgdet.model.adapter.config import AdapterConfig
from hsgdet.model.adapter.inspection import Inspector
from hsgdet.model.adapter.mining import add_mined_objects
from hsgdet.model.adapter.mosaics import MIN_MOSAIC_SIDE, MosaicSampler, choose_mosaic_side
from hsgdet.model.adapter.networks import (
    FrozenNetwork,
    Teacher,
    build_base_adapter,
    build_continued_adapter,
    interpolate_adapter,
    move_to_device,
)
from hsgdet.model.adapter.optimisation import AdapterOptimiser
from hsgdet.model.adapter.patches import (
    OBJECT_DTYPE,
    Patch,
    Role,
    build_patches,
)
from hsgdet.model.adapter.samples import AdaptedClass, Baseline, ClassReport, TrainingSample
from hsgdet.model.adapter.validation import (
    Comparison,
    Detector,
    View,
    build_prototype_detector,
    build_trained_detector,
    compare_detectors,
    hide_annotations,
    select_held_back_views,
)
from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.arrays import BoolArray, FloatArray
from hsgdet.model.network.adapter import AdapterNetwork
from hsgdet.model.network.hsgdet import HSGDet

_DEFAULT_CONFIG = AdapterConfig()
_PHASE_ENDS = (0.22, 0.5, 0.7, 0.86, 1.0)
"""Fractions of the steps. The imagery is searched again between phases."""
_HELD_BACK_PHASE_COUNT = 2
_CHANGED_CLASS_FRACTION = 0.75
"""Of the sampled objects, for the classes that have new annotations."""
_ERROR_WEIGHT, _MAX_ERROR_WEIGHT = 3, 6
"""An annotation that cannot be fitted may be wrong, and must not displace the others."""
_DRAWN_BOX_COUNTS, _SERVED_FRACTIONS = (5, 30), (0.65, 1)
"""The whole of the trained change overfits a few boxes, so only a fraction of it is served."""
_TEACHER_COST, _CLASS_COST = 0.08, 0.006
"""What each teacher and each further class adds, as a fraction of a step."""


class TrainingStoppedError(Exception):
    """`should_stop` returned true."""


class TrainingResult(NamedTuple):
    adapter: Adapter | None
    """It omits the classes that are not published. None if the previous one should remain."""
    reports: list[ClassReport]


def train_adapter(
    network: HSGDet,
    classes: Sequence[AdaptedClass],
    samples: Sequence[TrainingSample],
    previous: Adapter | None = None,
    device: str = "cpu",
    should_stop: Callable[[], bool] = lambda: False,
    report_progress: Callable[[float], None] = lambda _: None,
    config: AdapterConfig = _DEFAULT_CONFIG,
) -> TrainingResult:
    """On a CPU, equal arguments and thread counts give an equal adapter.

    Raises TrainingStoppedError, and ModelError if `previous` does not fit `network`.

    Args:
        network: the base network, which is not modified.
        previous: the published adapter of `network`, from which training continues.
        report_progress: is called with the fraction of the steps that is done.
    """
    previous_ids = previous.class_ids if previous else ()
    patches, _ = build_patches(samples, [c.class_id for c in classes])
    objects = _gather_objects(patches)
    trainable = [
        adapted
        for channel, adapted in enumerate(classes)
        if adapted.class_id in previous_ids
        or (adapted.trained_name and channel in objects["channel"])
        or channel in objects["channel"][objects["role"] == Role.POSITIVE]
    ]
    result = TrainingResult(None, [])
    if trainable and len(objects):
        run = _TrainingRun(network, trainable, samples, previous, device, should_stop, config)
        result = run.train(report_progress)
    reports = {report.class_id: report for report in result.reports}
    return result._replace(
        reports=[
            reports.get(c.class_id)
            or ClassReport(c.class_id, False, _get_baseline(c, previous), 0, None, None, ())
            for c in classes
        ]
    )


class _TrainingRun:
    def __init__(
        self,
        network: HSGDet,
        classes: Sequence[AdaptedClass],
        samples: Sequence[TrainingSample],
        previous: Adapter | None,
        device: str,
        should_stop: Callable[[], bool],
        config: AdapterConfig,
    ) -> None:
        self._classes, self._config, self._should_stop = classes, config, should_stop
        self._rng = np.random.default_rng(config.seed)
        self._patches, self._keys = build_patches(samples, [c.class_id for c in classes])
        self._baselines = [_get_baseline(adapted, previous) for adapted in classes]
        self._base = FrozenNetwork(network, device)
        self._inspector = Inspector(self._base, self._patches, self._rng, self._raise_if_stopped)

        objects, channels = _gather_objects(self._patches), np.arange(len(classes))
        is_trained = np.array([adapted.trained_name is not None for adapted in classes])
        self._is_changed = np.isin(channels, objects["channel"][objects["is_new"]])
        self._is_changed |= [baseline != "adapter" for baseline in self._baselines]
        self._has_teacher = is_trained | ~self._is_changed
        base = build_base_adapter(network, classes)
        self._initial = build_continued_adapter(network, classes, previous) if previous else base
        for module in (base, self._initial):
            move_to_device(module, self._base.device)
        self._base_adapter = base
        self._served_fraction = _choose_served_fraction(objects, is_trained)
        # Training continues from the whole change, or each run would shrink older classes again.
        start = (
            interpolate_adapter(base, self._initial, 1 / previous.served_fraction)
            if previous
            else base
        )
        self._adapter = copy.deepcopy(start)
        self._adapter.exemplars.data.zero_()
        teachers = [
            Teacher(base, is_trained),
            Teacher(start, self._has_teacher & ~is_trained),
        ]
        teachers = [teacher for teacher in teachers if teacher.is_taught.any()]

        self._side = choose_mosaic_side(self._patches, network.config.side_multiple)
        step_cost = 1 + _TEACHER_COST * len(teachers) + _CLASS_COST * (len(classes) - 1)
        step_cost *= (self._side / MIN_MOSAIC_SIDE) ** 2
        self._step_count = max(round(config.step_count / step_cost), 1)
        is_upright = ~is_trained & ~np.isin(channels, _list_oriented_channels(objects))
        self._optimiser = AdapterOptimiser(
            self._adapter, self._base, teachers, is_trained, is_upright, self._step_count, config
        )

    def train(self, report_progress: Callable[[float], None]) -> TrainingResult:
        views = select_held_back_views(self._patches, self._base.config.side_multiple)
        held_back_keys = [view.key for channel in views.values() for view in channel]
        patches = hide_annotations(self._patches, held_back_keys)
        self._fit_appearance(held_back_keys)
        key_weights, comparisons, step = np.ones(len(self._keys)), {}, 0
        for phase, end in enumerate(_PHASE_ENDS):
            if phase == _HELD_BACK_PHASE_COUNT:
                comparisons = {c: self._compare(c, views[c], held_back_keys) for c in views}
                patches = self._patches
                self._fit_appearance([])
            if phase >= _HELD_BACK_PHASE_COUNT:
                rows = self._inspector.annotations
                scores = self._inspector.match_annotations(self._build_served_adapter()).scores
                is_error = mark_errors(rows, scores, self._config.min_score)
                key_weights[rows["key"][is_error]] *= _ERROR_WEIGHT
                key_weights = key_weights.clip(max=_MAX_ERROR_WEIGHT)
            sampler = self._build_sampler(patches, key_weights, is_first_phase=phase == 0)
            step_count = math.ceil(end * self._step_count) - step
            for _ in self._optimiser.iter_steps(sampler, step_count, self._rng):
                self._raise_if_stopped()
                step += 1
                report_progress(step / self._step_count)
        self._adapter = self._build_served_adapter()
        return self._build_result(comparisons, self._calibrate())

    def _build_served_adapter(self) -> AdapterNetwork:
        return interpolate_adapter(self._base_adapter, self._adapter, self._served_fraction)

    def _raise_if_stopped(self) -> None:
        if self._should_stop():
            raise TrainingStoppedError("the adapter's training was stopped")

    def _select_embeddings(self, channel: int, excluded_keys: Sequence[int]) -> FloatArray:
        rows = self._inspector.annotations
        is_example = (rows["channel"] == channel) & (rows["role"] == Role.POSITIVE)
        return self._inspector.embeddings[is_example & ~np.isin(rows["key"], excluded_keys)]

    def _fit_appearance(self, excluded_keys: Sequence[int]) -> None:
        for channel in np.flatnonzero(~self._has_teacher).tolist():
            weights = fit_appearance_weights(self._select_embeddings(channel, excluded_keys))
            self._adapter.appearance_weights.data[channel] = torch.from_numpy(weights)

    def _compare(self, channel: int, views: list[View], held_back_keys: list[int]) -> Comparison:
        base, config = self._base, self._config

        def build_detector(adapter: AdapterNetwork) -> Detector:
            return lambda pixels: base.detect_objects(adapter, base.compute_features(pixels))

        if self._baselines[channel] == "adapter":
            baseline = build_detector(self._initial)
        elif name := self._classes[channel].trained_name:
            baseline = build_trained_detector(base, channel, name)
        else:
            examples = self._select_embeddings(channel, held_back_keys)
            baseline = build_prototype_detector(
                base, channel, examples, config.prototype_similarity
            )
        detector = build_detector(self._build_served_adapter())
        return compare_detectors(views, channel, detector, baseline, config.min_score)

    def _build_sampler(
        self, patches: list[Patch], key_weights: FloatArray, *, is_first_phase: bool
    ) -> MosaicSampler:
        windows, is_changed = self._inspector.search_windows, self._is_changed
        detections = self._inspector.search_imagery(self._adapter)
        weights = self._adapter.appearance_weights.cpu().numpy()
        is_fitted = (np.array(self._baselines) == "adapter") | (not is_first_phase)
        patches = add_mined_objects(
            hide_annotations(patches, self._find_misplaced_keys(weights)),
            windows,
            detections,
            weights,
            has_teacher=self._has_teacher,
            is_fitted=is_fitted,
        )
        channel_weights = np.where(
            is_changed,
            _CHANGED_CLASS_FRACTION / max(is_changed.sum(), 1),
            (1 - _CHANGED_CLASS_FRACTION) / max((~is_changed).sum(), 1),
        )
        return MosaicSampler(patches, windows, channel_weights, key_weights, self._side)

    def _find_misplaced_keys(self, appearance_weights: FloatArray) -> list[int]:
        """Return the rejections of added classes that resemble the examples as members do.

        Most are badly placed boxes on a member, which must not be trained on as background. The
        exemplars still suppress them.
        """
        rows = self._inspector.annotations
        weights = appearance_weights[rows["channel"]]
        is_similar = compute_appearance_logits(self._inspector.embeddings, weights) > 0
        is_rejected = (rows["role"] == Role.REJECTED) & ~self._has_teacher[rows["channel"]]
        return rows["key"][is_rejected & is_similar].tolist()

    def _calibrate(self) -> np.ndarray:
        """Calibrate the scores and fit the exemplars. Returns the positives still missed."""
        rows, min_score = self._inspector.annotations, self._config.min_score
        has_negatives = np.isin(
            np.arange(len(self._classes)),
            np.concatenate(
                [
                    rows["channel"][rows["role"] == Role.REJECTED],
                    *(patch.area_channels for patch in self._patches),
                ]
            ),
        )
        channels = np.flatnonzero(~self._has_teacher & ~has_negatives)
        self._adapter.appearance_weights.data[channels, -1] += PARTIAL_LABEL_OFFSET
        exemplars = fit_exemplars(rows, self._inspector.match_annotations(self._adapter), min_score)
        self._adapter.exemplars.data.copy_(torch.from_numpy(exemplars))
        is_missed = self._inspector.match_annotations(self._adapter).scores < min_score
        return rows[is_missed & (rows["role"] == Role.POSITIVE)]

    def _build_result(
        self, comparisons: dict[int, Comparison], missed: np.ndarray
    ) -> TrainingResult:
        worse = [channel for channel in comparisons if comparisons[channel].is_worse]
        published = [channel for channel in range(len(self._classes)) if channel not in worse]
        # One adapter serves every class, so it cannot keep the previous weights of only one.
        if any(self._baselines[channel] == "adapter" for channel in worse):
            published = []
        reports = [
            ClassReport(
                adapted.class_id,
                channel in published,
                self._baselines[channel],
                comparison.annotation_count if (comparison := comparisons.get(channel)) else 0,
                comparison.adapter_score if comparison else None,
                comparison.baseline_score if comparison else None,
                tuple(self._keys[key] for key in missed["key"][missed["channel"] == channel]),
            )
            for channel, adapted in enumerate(self._classes)
        ]
        if not published:
            return TrainingResult(None, reports)
        self._adapter.select_channels(published)
        class_ids = [self._classes[channel].class_id for channel in published]
        return TrainingResult(self._adapter.to_adapter(class_ids, self._served_fraction), reports)


def _gather_objects(patches: Sequence[Patch]) -> np.ndarray:
    return np.concatenate([np.zeros(0, OBJECT_DTYPE), *(patch.objects for patch in patches)])


def _choose_served_fraction(objects: np.ndarray, is_trained: BoolArray) -> float:
    """Choose for the class with the most drawn boxes, since all classes share the weights."""
    if is_trained.any():  # a correction takes effect only where it clearly outscores the base
        return 1
    drawn = objects[objects["is_drawn"] & (objects["role"] == Role.POSITIVE)]
    _, rows = np.unique(drawn["key"], return_index=True)
    count = np.bincount(drawn["channel"][rows], minlength=1).max()
    return float(np.interp(count, _DRAWN_BOX_COUNTS, _SERVED_FRACTIONS))


def _get_baseline(adapted: AdaptedClass, previous: Adapter | None) -> Baseline:
    if previous and adapted.class_id in previous.class_ids:
        return "adapter"
    return "network" if adapted.trained_name else "prototypes"


def _list_oriented_channels(objects: np.ndarray) -> np.ndarray:
    """The channels in which a person drew an oriented box."""
    is_oriented = objects["is_oriented"] & objects["is_drawn"] & (objects["role"] == Role.POSITIVE)
    return objects["channel"][is_oriented]
