"""Worker throughput by the number of waiting sightings, none of which form a cluster.

Usage: python -m benchmarks.worker [--waiting 100000]
"""

import argparse
import hashlib
import json
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from benchmarks.tiles import encode_image
from hsgdet.graph_store.sightings.sighting import BufferEntry, Sighting
from hsgdet.graph_store.vectors import pack_vector
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.embeddings import EMBEDDING_WIDTH, l2_normalize
from hsgdet.service.settings import Settings
from hsgdet.service.stores import open_stores
from hsgdet.service.worker.clip_embedder import ClipCropEmbedder
from hsgdet.service.worker.loop import Worker

SIGHTINGS_PER_STEP = 5000


def generate_sightings(files: ModelFiles, indices: range) -> list[bytes]:
    rng = np.random.default_rng(indices.start)
    crop = encode_image(rng.integers(0, 255, (16, 16, 3), np.uint8).repeat(8, 0).repeat(8, 1))
    sightings = (
        Sighting(
            source=hashlib.sha256(str(index).encode()).hexdigest(),
            box=(48, 48, 80, 80),
            score=0.5,
            parent_id=1,
            embedding=pack_vector(l2_normalize(rng.normal(size=EMBEDDING_WIDTH))),
            window=crop,
            window_box=(48, 48, 80, 80),
            window_scale=1,
            seen_at=datetime.now(UTC),
        )
        for index in indices
    )
    entries = (BufferEntry(fingerprint=files.fingerprint, sighting=s) for s in sightings)
    return [entry.model_dump_json().encode() for entry in entries]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waiting", type=int, default=100_000)
    total, files, seconds = (
        parser.parse_args().waiting + SIGHTINGS_PER_STEP,
        ModelFiles.find("default"),
        {},
    )
    with tempfile.TemporaryDirectory() as directory:
        settings = Settings(data_dir=Path(directory), max_waiting=total, max_crops=total)
        store, buffer = open_stores(settings, files)
        worker = Worker(settings, files, store, buffer, ClipCropEmbedder(settings))
        for waiting in range(0, total, SIGHTINGS_PER_STEP):
            buffer.push(generate_sightings(files, range(waiting, waiting + SIGHTINGS_PER_STEP)))
            start = time.perf_counter()
            while worker.process_batch():
                pass
            seconds[waiting] = time.perf_counter() - start
    rates = {waiting: round(SIGHTINGS_PER_STEP / elapsed) for waiting, elapsed in seconds.items()}
    print(json.dumps({"by_waiting": rates, "overall": round(total / sum(seconds.values()))}))


if __name__ == "__main__":
    main()
