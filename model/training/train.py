"""The training loop."""

import copy
import json
import multiprocessing
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import cv2
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.data.images import LabelledImage
from hsgdet.model.data.provenance import record_training_images
from hsgdet.model.lexicon.lexicon import LEXICON_DIRECTORY_NAME
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.model.training.appearance import fit_appearance_head
from hsgdet.model.training.batch import Batch
from hsgdet.model.training.checkpoint import check_training_config, load_checkpoint, save_checkpoint
from hsgdet.model.training.config import CHECKPOINT_FILE, TrainingConfig
from hsgdet.model.training.imprint import imprint_new_classes
from hsgdet.model.training.prepare import prepare_training
from hsgdet.model.training.retention import RetentionLoss
from hsgdet.model.training.sampler import CropSampler
from hsgdet.model.training.schedule import Schedule
from hsgdet.model.training.stem import distil_stem
from hsgdet.model.training.step import Trainer
from hsgdet.model.training.validation import compute_class_scores

_AVERAGED_FRACTION = 0.02
_CHECKPOINT_INTERVALS = {"cpu": 200, "cuda": 2000}
_VALIDATION_COUNT = 3
_APPEARANCE_BATCHES = 120
_STEM_STEPS = 600


@dataclass(frozen=True)
class RunOptions:
    """Options that may differ when a run is resumed, since the weights do not depend on them."""

    device: str = "cpu"
    workers: int = 0
    cache_bytes: int = 2**32
    validation_images: Sequence[LabelledImage] = ()
    last_step: int | None = None
    """Stop after this many steps, with the learning rate schedule of the whole run."""


def train_model(
    training_config: TrainingConfig,
    output_directory: Path,
    teacher_cache: Path,
    options: RunOptions,
) -> None:
    """Train into `output_directory`, resuming from its checkpoint if it has one."""
    checkpoint, taxonomy = output_directory / CHECKPOINT_FILE, None
    if checkpoint.exists():
        check_training_config(checkpoint, training_config)
        taxonomy = ModelFiles.find(output_directory).config.taxonomy
    lexicon = training_config.load_lexicon(output_directory)
    network, examples, retained, source_paths = prepare_training(
        training_config, teacher_cache, options.device, taxonomy, lexicon
    )
    base = ModelFiles.find(training_config.start) if training_config.start else None
    inherited = [*training_config.box_sets, *([base.directory] if base else [])]
    record_training_images(output_directory, source_paths, inherited)
    lexicon.save(output_directory / LEXICON_DIRECTORY_NAME)
    taxonomy, masked_fraction = network.config.taxonomy, training_config.masked_share
    sampler = CropSampler(examples, taxonomy, masked_fraction, options.cache_bytes, retained)
    if options.workers and _get_start_method() == "fork":
        sampler.fill_cache()
    network.to(options.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    torch.backends.cudnn.benchmark = True
    streams = torch.get_device_module(options.device)
    streams.synchronize()
    with streams.stream(streams.Stream()):
        schedule = Schedule(training_config, network.config.side_multiple, sampler)
        if base and not checkpoint.exists():
            _adapt_to_base_model(network, base, training_config, schedule, options)
        retention = None
        if base and retained:
            network.encoder.requires_grad_(False)
            retention = RetentionLoss(HSGDet.load(base), network, retained)
        trainer = Trainer(network, retention)
        averaged = _run_steps(trainer, training_config, schedule, checkpoint, options)
        fit_appearance_head(averaged, sampler, min(training_config.steps, _APPEARANCE_BATCHES))
        averaged.save(output_directory)


def _adapt_to_base_model(
    network: HSGDet,
    files: ModelFiles,
    training_config: TrainingConfig,
    schedule: Schedule,
    options: RunOptions,
) -> None:
    """Fit the stem and class rows that the base model in `files` lacks."""
    if files.config.stem != network.config.stem:
        steps = range(min(_STEM_STEPS, training_config.steps))
        teacher = HSGDet.load(files).to(options.device).encoder
        pixels = (batch.pixels[:8] for batch in _load_batches(schedule, steps, options))
        distil_stem(network.encoder, teacher, pixels, len(steps))  # type: ignore[arg-type]
    imprint_new_classes(
        network,
        files.config.taxonomy.classes,
        lambda count: _load_batches(schedule, range(min(count, training_config.steps)), options),
    )


def _run_steps(
    trainer: Trainer,
    training_config: TrainingConfig,
    schedule: Schedule,
    checkpoint: Path,
    options: RunOptions,
) -> HSGDet:
    """Returns the running average of the weights."""
    averaged = copy.deepcopy(trainer.network).requires_grad_(False)
    networks = [trainer.network, averaged]
    start = load_checkpoint(checkpoint, networks, trainer.optimiser) if checkpoint.exists() else 0
    current, means = (
        [t for t in n.get_stored_state().values() if t.is_floating_point()] for n in networks
    )
    interval = _CHECKPOINT_INTERVALS[options.device]
    validation_interval = interval * -(-training_config.steps // (interval * _VALIDATION_COUNT))
    history: dict[str, list[Tensor]] = defaultdict(list)
    end = min(options.last_step or training_config.steps, training_config.steps)
    batches = _load_batches(schedule, range(start, end), options)
    progress_bar = tqdm(batches, "training", training_config.steps, initial=start, mininterval=2)
    start_time = time.monotonic()
    for step, batch in enumerate(progress_bar, start):
        torch.manual_seed(training_config.seed * 2**32 + step)
        for name, loss in trainer.take_step(batch, schedule.plan_step(step)).items():
            history[name].append(loss.clone())
        window = max(1, min(step / 5, _AVERAGED_FRACTION * training_config.steps))
        torch._foreach_lerp_(means, current, 1 / window)
        if (completed_steps := step + 1) % interval and completed_steps < end:
            continue
        averaged.save(checkpoint.parent)
        save_checkpoint(checkpoint, training_config, completed_steps, networks, trainer.optimiser)
        record: dict[str, object] = {
            "step": completed_steps,
            "seconds": round(time.monotonic() - start_time),
        }
        record |= {name: round(torch.stack(v).mean().item(), 4) for name, v in history.items()}
        if options.validation_images and (
            completed_steps % validation_interval == 0 or completed_steps == end
        ):
            with torch.backends.cudnn.flags(enabled=True, benchmark=False):
                precisions = compute_class_scores(averaged, options.validation_images).precisions
            record |= {"map50": fmean(precisions.values() or [0]), "ap50": precisions}
            progress_bar.set_postfix(map50=record["map50"])
        with checkpoint.with_name("losses.jsonl").open("a") as log:
            print(json.dumps(record), file=log)
        history.clear()
    return averaged


def _load_batches(schedule: Schedule, steps: range, options: RunOptions) -> Iterable[Batch]:
    cv2.setNumThreads(0)  # OpenCV's thread pool is not fork-safe
    return DataLoader(
        schedule,
        batch_size=None,
        sampler=steps,
        num_workers=options.workers,
        pin_memory=options.device == "cuda",
        multiprocessing_context=_get_start_method() if options.workers else None,
    )


def _get_start_method() -> str:
    return "fork" if "fork" in multiprocessing.get_all_start_methods() else "spawn"
