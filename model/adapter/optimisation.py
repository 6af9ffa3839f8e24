"""The gradient steps. Each encodes one new mosaic, and replays the encoder maps of earlier ones."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hsgdet.model.adapter.config import AdapterConfig
from hsgdet.model.adapter.loss import (
    CellTargets,
    TeacherOutput,
    build_cell_targets,
    compute_adapter_loss,
)
from hsgdet.model.adapter.mosaics import Mosaic, MosaicSampler
from hsgdet.model.adapter.networks import FrozenNetwork, Teacher
from hsgdet.model.arrays import BoolArray
from hsgdet.model.network.adapter import AdapterNetwork

_REPLAY_CAPACITY = 48
_WARM_UP_FRACTION = 0.08
_DECAY_FRACTION = 0.6
_MIN_WEIGHT_SCALE = 0.01
_MAX_GRADIENT_NORM = 5.0


class _EncodedMosaic(NamedTuple):
    maps: list[Tensor]
    targets: CellTargets
    teacher_outputs: list[TeacherOutput]


class AdapterOptimiser:
    def __init__(
        self,
        adapter: AdapterNetwork,
        base: FrozenNetwork,
        teachers: Sequence[Teacher],
        is_trained: BoolArray,
        is_upright: BoolArray,
        step_count: int,
        config: AdapterConfig,
    ) -> None:
        self._adapter, self._base, self._teachers = adapter, base, teachers
        self._is_trained, self._config = is_trained, config
        self._is_upright = torch.from_numpy(is_upright).to(base.device)
        self._replay: deque[_EncodedMosaic] = deque(maxlen=_REPLAY_CAPACITY)
        # Folding the batch norms gives each layer's weights a different scale.
        groups = [
            {
                "params": list(layer.requires_grad_().parameters()),
                "lr": config.rate * _compute_weight_scale(layer),
            }
            for layer in adapter.modules()
            if isinstance(layer, nn.Conv2d)
        ]
        self._optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)

        def compute_rate_factor(step: int) -> float:
            warm_up = (step + 1) / (_WARM_UP_FRACTION * step_count + 1)
            return min(warm_up, 1, 0.02 + (1 - step / step_count) / _DECAY_FRACTION)

        self._schedule = torch.optim.lr_scheduler.LambdaLR(self._optimiser, compute_rate_factor)

    def iter_steps(
        self, sampler: MosaicSampler, step_count: int, rng: np.random.Generator
    ) -> Iterator[None]:
        """Yield after each step. A second thread draws and encodes the mosaics ahead of it."""
        with ThreadPoolExecutor(1, "mosaics") as pool:
            for mosaic in pool.map(
                lambda child_rng: self._encode_mosaic(sampler.draw_mosaic(child_rng)),
                rng.spawn(step_count),
            ):
                self._run_step(mosaic, rng)
                yield

    @torch.enable_grad()
    def _run_step(self, mosaic: _EncodedMosaic, rng: np.random.Generator) -> None:
        indices = rng.permutation(len(self._replay))[: self._config.replay_count]
        batch = [mosaic, *(self._replay[index] for index in indices)]
        self._replay.append(mosaic)
        maps, targets, teacher_outputs = zip(*batch, strict=True)
        loss = compute_adapter_loss(
            self._adapter([torch.cat(level) for level in zip(*maps, strict=True)]),
            targets,
            list(zip(*teacher_outputs, strict=True)),
            self._is_upright,
        )
        self._optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self._adapter.parameters(), _MAX_GRADIENT_NORM)
        self._optimiser.step()
        self._schedule.step()

    @torch.no_grad()
    def _encode_mosaic(self, mosaic: Mosaic) -> _EncodedMosaic:
        maps, device = self._base.compute_maps(mosaic.pixels), self._base.device
        teacher_outputs = []
        for network, is_taught in self._teachers:
            dense = network(maps)
            scores = dense.class_logits[0].sigmoid()
            scores[:, ~is_taught] = -1
            teacher_outputs.append(TeacherOutput(scores, dense.boxes[0], dense.shapes[0]))
        targets = build_cell_targets(mosaic, self._is_trained)
        return _EncodedMosaic(
            maps, CellTargets._make(x.to(device) for x in targets), teacher_outputs
        )


def _compute_weight_scale(layer: nn.Conv2d) -> float:
    return max(float(layer.weight.detach().square().mean().sqrt()), _MIN_WEIGHT_SCALE)
