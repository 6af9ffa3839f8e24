"""One optimisation step. All shapes are static, so a GPU replays it as a CUDA graph."""

from collections import Counter, defaultdict

import torch
from torch import Tensor, nn

from hsgdet.model.network.geometry import compute_centres_and_sizes, gather_rows, shift_boxes
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.model.training.batch import Batch
from hsgdet.model.training.box_loss import split_rectangles
from hsgdet.model.training.dense_loss import compute_dense_losses
from hsgdet.model.training.query_loss import compute_query_losses
from hsgdet.model.training.retention import RetentionLoss
from hsgdet.model.training.schedule import StepPlan

_PEAK_RATES = {"encoder.backbone": 7e-4, "pyramid": 2e-3, "dense_head": 2e-3, "": 1e-3}
_WEIGHT_DECAY = 0.05
_MAX_GRADIENT_NORM = 5.0
_GIVEN_BOXES_PER_QUERY = 0.125
_JITTER = 0.07
_STEPS_BEFORE_CAPTURE = 3
Losses = dict[str, Tensor]


class Trainer:
    def __init__(self, network: HSGDet, retention: RetentionLoss | None = None) -> None:
        self.network = network
        self._retention = retention
        self.device = network.image_mean.device
        self.optimiser = _make_optimiser(network)
        self._step_counts = Counter[StepPlan]()
        self._graphs: dict[StepPlan, tuple[torch.cuda.CUDAGraph, Batch, Losses]] = {}

    def take_step(self, batch: Batch, plan: StepPlan) -> Losses:
        """On a GPU, call on one non-default stream. The next step overwrites the result."""
        for group in self.optimiser.param_groups:
            group["lr"].fill_(group["peak"] * plan.rate)
        key = plan._replace(rate=0)
        self._step_counts[key] += 1
        if self.device.type != "cuda" or self._step_counts[key] <= _STEPS_BEFORE_CAPTURE:
            return self._update_weights(batch.to(self.device), plan)
        if key not in self._graphs:
            graph, inputs = torch.cuda.CUDAGraph(), batch.to(self.device)
            self.optimiser.zero_grad()
            stream = torch.cuda.current_stream()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._graphs[key] = graph, inputs, self._update_weights(inputs, plan)
        graph, inputs, losses = self._graphs[key]
        for buffer, values in zip(inputs, batch, strict=True):
            buffer.copy_(values, non_blocking=True)
        graph.replay()
        return losses

    def _update_weights(self, batch: Batch, plan: StepPlan) -> Losses:
        self.network.train()
        if plan.freeze_norms or self._retention:
            for module in self.network.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        self.optimiser.zero_grad()
        losses = compute_losses(self.network, batch, plan.queries, self._retention)
        torch.stack(list(losses.values())).sum().backward()
        parameters = list(self.network.parameters())
        nn.utils.clip_grad_norm_(parameters, _MAX_GRADIENT_NORM, foreach=True)
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.nan_to_num_(0, 0, 0)
        self.optimiser.step()
        return {name: loss.detach() for name, loss in losses.items()}


def compute_losses(
    network: HSGDet, batch: Batch, queries: int, retention: RetentionLoss | None = None
) -> Losses:
    device = batch.pixels.device
    given = _draw_given_boxes(batch, round(_GIVEN_BOXES_PER_QUERY * queries))
    with torch.autocast(device.type, torch.bfloat16, _has_fast_bfloat16(device), False):
        output = network.compute_outputs(batch.pixels, queries, given, batch.masked)
    losses = compute_dense_losses(output.dense, batch)
    losses |= compute_query_losses(network.graph, output, batch)
    return losses | retention(output, batch, queries) if retention else losses


def jitter_boxes(boxes: Tensor) -> Tensor:
    return shift_boxes(*compute_centres_and_sizes(boxes), torch.randn_like(boxes) * _JITTER)


def _draw_given_boxes(batch: Batch, count: int) -> Tensor:
    """Return jittered targets and regions, to train the decoder and CR2T on missed objects."""
    envelopes = split_rectangles(batch.rectangles).compute_envelopes()
    priority = torch.rand_like(batch.confidence) + (batch.confidence > 0)
    targets = gather_rows(envelopes, priority.topk(count, dim=1).indices)
    return jitter_boxes(torch.cat([targets, batch.regions[:, :count]], dim=1))


def _make_optimiser(network: HSGDet) -> torch.optim.Optimizer:
    groups, device = defaultdict(list), network.image_mean.device
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            peak = next(rate for prefix, rate in _PEAK_RATES.items() if name.startswith(prefix))
            groups[peak, _WEIGHT_DECAY if parameter.ndim > 1 else 0].append(parameter)
    options = [
        {"params": p, "peak": peak, "weight_decay": decay, "lr": torch.zeros((), device=device)}
        for (peak, decay), p in groups.items()
    ]
    return torch.optim.AdamW(
        options, betas=(0.9, 0.99), fused=True, capturable=device.type == "cuda"
    )


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
