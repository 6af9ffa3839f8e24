"""The worker runs an ONNX export of CLIP, so that FAISS and PyTorch never share a process."""

import subprocess
import sys
from contextlib import contextmanager, suppress

import numpy as np
import psutil
import pytest

from hsgdet.graph_store.sightings.queries import read_ids_with_clip
from hsgdet.model.clip.encoder import ClipModel
from hsgdet.model.embeddings import centre_embeddings, l2_normalize
from hsgdet.model.errors import ModelError
from hsgdet.service.settings import Settings
from hsgdet.service.worker.clip_embedder import ClipCropEmbedder, render_views
from hsgdet.service.worker.clip_session import EXPORTER_FACTORY
from tests.support.doubles import encode_image, make_tile
from tests.support.processes import wait_until
from tests.support.sightings import make_sighting

TIMEOUT_SECONDS = 600
BOX = (100, 40, 140, 60)
# `hsgdet worker`, which prints the OpenMP users that it has imported after SIGTERM stops it.
WORKER_PROGRAM = """
import sys
from hsgdet.service.cli.app import app
app(["worker"], standalone_mode=False)
print(*sorted({"faiss", "torch"} & sys.modules.keys()))
"""
embedded_store_only = pytest.mark.parametrize("store_env", ["embedded_env"], indirect=True)


def list_exporters(parent):
    children = []
    for child in parent.children():
        with suppress(psutil.NoSuchProcess):
            if EXPORTER_FACTORY in child.cmdline():
                children.append(child)
    return children


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def start_worker():
    command = [sys.executable, "-P", "-c", WORKER_PROGRAM]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
        try:
            yield worker
        finally:
            with suppress(psutil.NoSuchProcess):
                worker.kill()


@embedded_store_only
def test_worker_embeds_crops_without_importing_torch(service):
    service.post_tiles(range(5))
    with start_worker() as worker:
        wait_until(lambda: not service.pipeline.buffer.count_pending(), TIMEOUT_SECONDS, "CLIP")
        assert len(read_ids_with_clip(service.pipeline.store)) == 5
        assert not list_exporters(worker)
        worker.terminate()
        assert worker.communicate(timeout=TIMEOUT_SECONDS)[0].split() == ["faiss"]


@embedded_store_only
def test_exporter_exits_when_worker_is_killed(service, monkeypatch, tmp_path):
    monkeypatch.setenv("HSGDET_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    service.post_tiles(range(5))
    with start_worker() as worker:
        wait_until(lambda: list_exporters(worker), TIMEOUT_SECONDS, "the exporter")
        [child] = list_exporters(worker)
        wait_until(lambda: child.memory_info().rss > 150e6, TIMEOUT_SECONDS, "PyTorch's import")
        worker.kill()
        wait_until(lambda: has_exited(child), TIMEOUT_SECONDS, "the exporter to exit")
    assert not list(tmp_path.rglob("*.onnx"))


def test_embeddings_match_torch_in_any_batch_after_a_load_failure(files, monkeypatch, tmp_path):
    sightings = [
        make_sighting(str(seed), window=encode_image(make_tile(seed), "JPEG"), window_box=BOX)
        for seed in range(2)
    ]
    embedder = ClipCropEmbedder(Settings(device="cpu"))
    with monkeypatch.context() as patch, pytest.raises(ModelError, match="CLIP_DIR must hold"):
        patch.setenv("HSGDET_CLIP_DIR", str(tmp_path))
        embedder(sightings)
    embeddings = embedder(sightings)
    np.testing.assert_allclose(
        ClipCropEmbedder(Settings(device="cpu"))(sightings[1:]), embeddings[1:], atol=1e-5
    )
    views = ClipModel().embed_images(render_views(sightings[0]))
    expected = l2_normalize(centre_embeddings(views, files.load_tensor("image_mean")).sum(axis=0))
    assert expected @ embeddings[0] > 0.95
