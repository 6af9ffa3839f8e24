"""A purge reaches the buffer, later backups, the catalog and work that was already accepted."""

import base64
import hashlib

import pytest
from typer.testing import CliRunner

from hsgdet.graph_store.sightings.sighting import BufferEntry
from hsgdet.service.cli.app import app
from tests.support.doubles import encode_image, make_tile

IMAGE = encode_image(make_tile(0, "silo"))
SOURCE = hashlib.sha256(IMAGE).hexdigest()


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def list_buffered_sightings(service):
    pages = service.pipeline.buffer.iter_entries(100)
    return [BufferEntry.model_validate_json(e).sighting for page in pages for e in page.values()]


@pytest.mark.parametrize("interface", ["route", "command"])
def test_purge_erases_buffered_entries_and_stored_detections(service, tmp_path, interface):
    service.post_tiles([0, 1], "silo", collection="farm")
    purged, kept = list_buffered_sightings(service)
    detection_count = service.get("/stats")["catalog"]["detections"]
    if interface == "route":
        service.client.delete(f"/sources/{SOURCE}").raise_for_status()
    else:
        run_command("vocabulary", "purge", SOURCE)
    assert list_buffered_sightings(service) == [kept]
    assert service.get("/stats")["catalog"]["detections"] == detection_count / 2 > 0

    run_command("backup", backup_path := tmp_path / "store.backup")
    # A fragment can straddle two database pages, so several are searched for.
    is_in_backup = [
        any(encoded[start : start + 40] in backup_path.read_bytes() for start in (-900, -600))
        for encoded in (base64.urlsafe_b64encode(s.window) for s in (purged, kept))
    ]
    assert is_in_backup == [False, True]


def test_request_in_progress_stores_nothing_after_a_purge(service, monkeypatch):
    runtime = service.pipeline.batcher.runtime
    run_batch = runtime.run

    def purge_and_run_batch(batch):
        run_command("vocabulary", "purge", SOURCE)
        return run_batch(batch)

    with monkeypatch.context() as patch:
        patch.setattr(runtime, "run", purge_and_run_batch)
        service.post(IMAGE, collection="farm")
    assert list_buffered_sightings(service) == []
    assert service.get("/stats")["catalog"]["detections"] == 0
    service.post(IMAGE)
    assert [sighting.source for sighting in list_buffered_sightings(service)] == [SOURCE]
