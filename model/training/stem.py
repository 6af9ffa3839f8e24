"""Distil an encoder's stem into the cheaper patch stem."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from hsgdet.model.network.encoders import LightEncoder

_PEAK_RATE = 8e-3


def distil_stem(
    student: LightEncoder, teacher: LightEncoder, batches: Iterable[Tensor], steps: int
) -> None:
    """Fit the student's feature map at stride 4 to the teacher's, on `steps` batches of pixels."""
    student_stem, teacher_stem = student.get_stem().train(), teacher.eval().get_stem()
    optimiser = torch.optim.AdamW(student_stem.parameters(), weight_decay=0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, _PEAK_RATE, max(steps, 20), pct_start=0.1
    )
    for pixels in batches:
        images = student.normalize(pixels.to(student.mean.device))
        with torch.no_grad():
            expected = teacher_stem(images)
        optimiser.zero_grad()
        functional.mse_loss(student_stem(images), expected).backward()
        optimiser.step()
        schedule.step()
