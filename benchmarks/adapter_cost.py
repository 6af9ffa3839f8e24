"""The CPU time that an adapter adds to the detection of a tile.

Usage: python -m benchmarks.adapter_cost IMAGE_DIRECTORY [--absent]

The adapters are untrained. Each class starts from the objectness row, so every object is proposed;
with `--absent`, none is, as on tiles without the added classes.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.tiles import TILE_SIZE, cut_tiles
from hsgdet.model.adapter.weights import Adapter
from hsgdet.model.imagery.source import ImageSource
from hsgdet.model.network.adapter import AdapterNetwork
from hsgdet.model.network.hsgdet import HSGDet
from hsgdet.service.detection.pipeline import open_pipeline
from hsgdet.service.detection.scene_detector import DetectionTask
from hsgdet.service.options import DetectOptions
from hsgdet.service.settings import Settings

TILE_COUNT = 20
CLASS_COUNTS = (1, 50)
FIRST_CLASS_ID = 1000
ABSENT_LOGIT_OFFSET = -5


def build_adapter(network: HSGDet, class_count: int, is_absent: bool) -> Adapter:
    adapter_network = AdapterNetwork.from_base(network, class_count)
    _, biases = adapter_network.get_class_parameters()
    biases += ABSENT_LOGIT_OFFSET * is_absent
    return adapter_network.to_adapter(range(FIRST_CLASS_ID, FIRST_CLASS_ID + class_count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--absent", action="store_true")
    arguments = parser.parse_args()
    tiles = cut_tiles(arguments.directory, TILE_SIZE, 1 + TILE_COUNT)
    seconds: dict[int, float] = Counter()
    with (
        tempfile.TemporaryDirectory() as directory,
        open_pipeline(Settings(data_dir=Path(directory), threads=1)) as pipeline,
    ):
        network, vocabulary = HSGDet.load(pipeline.files), pipeline.vocabulary_cache.current
        adapters = {0: None} | {
            count: build_adapter(network, count, arguments.absent) for count in CLASS_COUNTS
        }
        for index, tile in enumerate(tiles):
            for count, adapter in adapters.items():
                options = DetectOptions(learn=False)
                task = DetectionTask(options, vocabulary, TILE_SIZE**2, adapter=adapter)
                start = time.process_time()
                list(pipeline.run(ImageSource(None, tile), task))
                if index:  # the first tile loads the adapter
                    seconds[count] += time.process_time() - start
    print(json.dumps({count: round(seconds[count] / seconds[0], 3) for count in CLASS_COUNTS}))


if __name__ == "__main__":
    main()
