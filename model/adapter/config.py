"""The hyperparameters of an adapter's training. This module does not import PyTorch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AdapterConfig:
    seed: int = 0
    step_count: int = 270
    """Of 320 px mosaics. Costlier steps are fewer, so that the total work is constant."""
    replay_count: int = 2
    """The earlier mosaics in each step, besides a new one. Their encoder maps are cached."""
    rate: float = 0.03
    """The peak learning rate, as a fraction of each weight tensor's root mean square."""
    min_score: float = 0.35
    """The service's default `min_score`, for which scores are calibrated."""
    prototype_similarity: float = 0.7
    """The service's `cluster_similarity`, for the prototype baseline."""
