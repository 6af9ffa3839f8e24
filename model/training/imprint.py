"""Initialize the dense head's rows for new classes before fine-tuning.

At the low learning rate that preserves the old classes, a new class's row would barely change.
"""

from collections.abc import Callable, Collection, Iterable

import torch

from hsgdet.model.adapter.weights import NON_CLASS_ROW_COUNT, OBJECTNESS_ROW
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.model.training.batch import Batch
from hsgdet.model.training.dense_loss import compute_dense_losses

_STEPS = 100
_PEAK_RATE = 0.04


def imprint_new_classes(
    network: HSGDet, old_classes: Collection[str], load_batches: Callable[[int], Iterable[Batch]]
) -> None:
    """Copy the objectness row to each new row, and fit those with all other weights frozen."""
    classes, predict = network.config.taxonomy.classes, network.dense_head.predict
    rows = [row for row, name in enumerate(classes, NON_CLASS_ROW_COUNT) if name not in old_classes]
    if not (rows and predict.weight.requires_grad):
        return
    parameters, device = list(predict.parameters()), predict.weight.device
    is_new = torch.zeros(predict.out_channels, device=device)
    is_new[rows] = 1
    for parameter in parameters:
        parameter.data[rows] = parameter.data[OBJECTNESS_ROW].clone()
    optimiser = torch.optim.Adam(parameters, _PEAK_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, _STEPS)
    network.eval()
    for batch in (batch.to(device) for batch in load_batches(_STEPS)):
        with torch.no_grad():
            pyramid = network.pyramid(network.encoder(batch.pixels))
        loss = compute_dense_losses(network.dense_head(pyramid), batch)["dense_class"]
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(loss, parameters), strict=True
        ):
            parameter.grad = gradient * is_new.view(-1, *[1] * (gradient.ndim - 1))
        optimiser.step()
        schedule.step()
    optimiser.zero_grad()
