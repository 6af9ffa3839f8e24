"""The crop size, learning rate and batch of each step of a run."""

from typing import NamedTuple

import numpy as np
from torch.utils.data import Dataset

from hsgdet.model.training.batch import Batch
from hsgdet.model.training.config import TrainingConfig
from hsgdet.model.training.sampler import CropSampler

_WARM_UP_FRACTION = 0.02
_FROZEN_NORM_FRACTION = 0.05
_SMALL_SIDE, _LARGE_SIDE = 320, 512
_PIXELS_PER_QUERY = 2048


class StepPlan(NamedTuple):
    side: int
    crops: int
    queries: int
    rate: float
    """A fraction of the peak learning rate."""
    freeze_norms: bool


class Schedule(Dataset[Batch]):
    """The run's batches by step. Each depends only on the seed and the step."""

    def __init__(
        self, training_config: TrainingConfig, side_multiple: int, sampler: CropSampler
    ) -> None:
        self._training_config = training_config
        self._side_multiple = side_multiple
        self._sampler = sampler

    def plan_step(self, step: int) -> StepPlan:
        """Every third step uses small crops, to suit small images. Pixels per step stay equal."""
        training_config, progress = self._training_config, step / self._training_config.steps
        warm_up = min(1, (step + 1) / max(_WARM_UP_FRACTION * training_config.steps, 30))
        rate = training_config.rate * warm_up * min(1, 0.01 + (1 - progress) / 0.7)
        side = _SMALL_SIDE if step % 3 == 0 else _LARGE_SIDE
        crops = max(1, round(training_config.batch_size * (_SMALL_SIDE / side) ** 2))
        side = round(side / self._side_multiple) * self._side_multiple
        # Fine-tuning on a subset keeps the base model's batch normalization statistics.
        is_fine_tuning = training_config.replay is not None or training_config.new_decoder
        freeze_norms = is_fine_tuning or progress >= 1 - _FROZEN_NORM_FRACTION
        return StepPlan(side, crops, side**2 // _PIXELS_PER_QUERY, rate, freeze_norms)

    def __getitem__(self, step: int) -> Batch:
        plan, rng = self.plan_step(step), np.random.default_rng([self._training_config.seed, step])
        return self._sampler.draw_batch(rng, plan.side, plan.crops)
