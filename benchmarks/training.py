"""Training step time, compared with OWL-ViT's forward pass.

Usage: python -m benchmarks.training SET
"""

import argparse
import json
import statistics
from pathlib import Path

import torch

from benchmarks import peers
from benchmarks.tiles import summarise_latencies, time_call
from hsgdet.model.training.config import TrainingConfig
from hsgdet.model.training.prepare import prepare_training
from hsgdet.model.training.sampler import CropSampler
from hsgdet.model.training.schedule import Schedule
from hsgdet.model.training.step import Trainer
from hsgdet.service.settings import Settings

WARM_UP_STEPS, TIMED_STEPS = 8, 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", type=Path)
    training_config = TrainingConfig(
        box_sets=[parser.parse_args().set], unlabelled=[], background=[], sparse_classes=[],
        min_boxes=20, encoder="light", steps=10_000, seed=0, start="default", batch_size=6,
    )  # fmt: skip
    network, examples, *_ = prepare_training(
        training_config, Settings().cache_dir / "teachers", "cpu"
    )
    network.to(memory_format=torch.channels_last)
    sampler = CropSampler(examples, network.config.taxonomy, training_config.masked_share)
    schedule, trainer = (
        Schedule(training_config, network.config.side_multiple, sampler),
        Trainer(network),
    )

    def take_step(step: int) -> None:
        trainer.take_step(schedule[step], schedule.plan_step(step))

    seconds = [time_call(take_step, step) for step in range(WARM_UP_STEPS + TIMED_STEPS)][
        WARM_UP_STEPS:
    ]
    owl_rate = peers.measure_calls_per_second(
        peers.build_owl_forward(network.config.taxonomy.classes)
    )
    report = summarise_latencies(seconds) | {
        "owlvit_passes_per_step": statistics.fmean(seconds) * owl_rate
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
