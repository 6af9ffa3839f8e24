"""Discovery without a server keeps FAISS out of the process that runs PyTorch."""

import subprocess
import sys
from pathlib import Path

SCRIPT = """
import sys
from pathlib import Path

import hsgdet
from hsgdet.service.cli.app import app
from hsgdet.service.inference import loading
from hsgdet.service.worker import clip_embedder
from tests.support.doubles import BlockRuntime, embed_as_network, encode_image, make_tile

loading.open_runtime = lambda files, *_: BlockRuntime(files)
clip_embedder.ClipCropEmbedder = lambda _: embed_as_network
directory = Path(sys.argv[1])
(images := directory / "images").mkdir()
for seed in range(5):
    (images / f"{seed}.png").write_bytes(encode_image(make_tile(seed)))
options = ["--learn", f"--data-dir={directory / 'store'}", f"--out={directory / 'out.json'}"]
app(["detect", str(images), *options], standalone_mode=False)
with hsgdet.Detector(data_dir=directory / "store", learn=True) as detector:
    print(*sorted(d.label for d in detector.detect(make_tile(9)).detections))
print("faiss" in sys.modules)
"""


def test_command_and_detector_discover_a_class_without_importing_faiss(tmp_path):
    command, repository = [sys.executable, "-c", SCRIPT, tmp_path], Path(__file__).parents[2]
    output = subprocess.check_output(command, cwd=repository, text=True)
    assert output.splitlines()[-2:] == ["airplane lighthouse", "False"]
