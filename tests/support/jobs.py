"""A scene of several rows of slices, and helpers to run it as a job."""

import threading

from tests.support.doubles import BLUE, BlockRuntime, make_image
from tests.support.processes import wait_until
from tests.support.rasters import UTM, encode_tiff

BLOCKS = [(100, y, 140, y + 60) for y in range(50, 5900, 200)]
SCENE = encode_tiff(make_image(300, 6000, BLOCKS, BLUE), **UTM, tiled=True)


class PausingRuntime(BlockRuntime):
    """Sets `paused` after `batch_count` batches, then blocks until `resumed` is set."""

    def __init__(self, files, batch_count=4):
        super().__init__(files)
        self.paused, self.resumed = threading.Event(), threading.Event()
        self._batch_count = batch_count

    def run(self, batch):
        if len(self.batch_sizes) >= self._batch_count:
            self.paused.set()
            assert self.resumed.wait(60)
        return super().run(batch)


def submit_job(client, content=SCENE, **options):
    response = client.post("/jobs", content=content, params=options)
    assert response.status_code == 202, response.text
    return response.headers["location"]


def wait_for_job(client, url):
    wait_until(lambda: client.get(url).json()["expires_at"], 60, "the job")
    return client.get(url).json()


def list_boxes(detections):
    return sorted(tuple(detection["box"]) for detection in detections)
