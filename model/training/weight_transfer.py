"""Initialize a network from a base model, which may have fewer classes."""

from collections.abc import Sequence

import torch

from hsgdet.model.config import ModelConfig
from hsgdet.model.network.hsgdet import HSGDet

TRUNK_PREFIXES = ("encoder.", "pyramid.", "dense_head.", "image_mean")
_PROPOSAL_PROJECTION_KEY = "decoder.start.opinion.0.weight"


def transfer_weights(network: HSGDet, base_network: HSGDet, *, trunk_only: bool) -> None:
    """Copy the tensors that both networks have. Class and node rows are matched by name."""
    new_rows, old_rows = (_get_row_names(n.config) for n in (network, base_network))
    state = network.get_stored_state()
    for key, old in base_network.get_stored_state().items():
        if key == "graph.text" or (trunk_only and not key.startswith(TRUNK_PREFIXES)):
            continue
        if key not in state:
            continue  # a layer of a stem that was replaced
        if key not in new_rows:
            state[key].copy_(old)
            continue
        (axis, names), (_, old_names) = new_rows[key], old_rows[key]
        shared = [name for name in names if name in old_names]
        destination, source = (
            torch.tensor([n.index(name) for name in shared]) for n in (names, old_names)
        )
        if key == _PROPOSAL_PROJECTION_KEY:
            state[key].zero_()  # so that a new class initially has no effect on the decoder
        state[key].index_copy_(axis, destination, old.index_select(axis, source))


def _get_row_names(config: ModelConfig) -> dict[str, tuple[int, Sequence[str | int]]]:
    """Map each class-dependent tensor's key to its class axis and that axis's row names."""
    taxonomy = config.taxonomy
    predictions: list[str | int] = [*range(4 + 1), *taxonomy.classes]
    return {
        "dense_head.predict.weight": (0, predictions),
        "dense_head.predict.bias": (0, predictions),
        _PROPOSAL_PROJECTION_KEY: (1, [0, *taxonomy.classes, 1, 2]),
        "graph.keys": (0, taxonomy.names),
        "graph.others": (0, [taxonomy.names[node] for node in taxonomy.branches]),
        **{
            f"decoder.layers.{layer}.class_corrections.{name}": (0, taxonomy.classes)
            for layer in range(config.layers)
            for name in ("weight", "bias")
        },
    }
