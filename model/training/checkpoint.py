"""Save and load the state of a training run, in one safetensors file."""

from collections import defaultdict
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from hsgdet.model.atomic_files import replace_atomically
from hsgdet.model.errors import ModelError
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.model.training.config import TrainingConfig


def save_checkpoint(
    path: Path,
    training_config: TrainingConfig,
    step: int,
    networks: list[HSGDet],
    optimiser: torch.optim.Optimizer,
) -> None:
    groups = {f"network{i}": network.get_stored_state() for i, network in enumerate(networks)}
    groups |= {str(index): state for index, state in optimiser.state_dict()["state"].items()}
    tensors = {
        f"{g}/{k}": v.cpu().contiguous() for g, state in groups.items() for k, v in state.items()
    }
    metadata = {"recipe": training_config.model_dump_json(), "step": str(step)}
    with replace_atomically(path) as partial:
        save_file(tensors, partial, metadata)


def check_training_config(path: Path, training_config: TrainingConfig) -> None:
    """Raises ModelError if the checkpoint is of a run with other data or options."""
    with safe_open(path, framework="pt") as file:
        stored_config = file.metadata()["recipe"]
    if TrainingConfig.model_validate_json(stored_config) != training_config:
        raise ModelError(
            f"{path} is from a run with other data or options; repeat them, or choose another "
            f"output directory. They were: {stored_config}"
        )


def load_checkpoint(path: Path, networks: list[HSGDet], optimiser: torch.optim.Optimizer) -> int:
    """Restore in place, and return the next step."""
    groups: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    with safe_open(path, framework="pt") as file:
        metadata = file.metadata()
        for name in file.keys():  # noqa: SIM118 (not a dict)
            group, _, key = name.partition("/")
            groups[group][key] = file.get_tensor(name)
    for i, network in enumerate(networks):
        network.load_stored_state(groups.pop(f"network{i}"))
    state = {int(index): tensors for index, tensors in groups.items()}
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    # The fused optimiser requires each moment to have its parameter's memory layout.
    for parameter, moments in optimiser.state.items():
        for key in ("exp_avg", "exp_avg_sq"):
            moments[key] = torch.empty_like(parameter).copy_(moments[key])
    return int(metadata["step"])
