from datetime import UTC, datetime

from hsgdet.graph_store.sightings.sighting import BufferEntry
from tests.support.sightings import make_sighting


def list_buffered_sources(buffer):
    return [BufferEntry.model_validate_json(p).sighting.source for p in buffer.read(100).values()]


def test_detect_warns_at_byte_limit_until_buffer_drains(service):
    service.post_tiles([0])
    service.pipeline.settings.max_buffer_bytes = service.pipeline.buffer.count_bytes() * 3 // 2
    assert service.post_tiles([1])["results"][0]["warning_codes"] == ["buffer_full"]
    assert service.create_worker().process_batch() == 1
    assert service.post_tiles([1])["results"][0]["warning_codes"] == []


def test_request_accepted_before_purge_leaves_nothing_in_buffer(service):
    service.learn_classes(silo=[0])
    [summary], accepted_at = service.get("/sources"), datetime.now(UTC)
    service.client.delete(f"/sources/{summary['source']}").raise_for_status()
    publisher, buffer = service.pipeline.publisher, service.pipeline.buffer
    sightings = [make_sighting(source=summary["source"]), make_sighting("b")]
    for push_count in (1, 2):
        publisher.publish(sightings, accepted_at)
        assert list_buffered_sources(buffer) == ["b" * 64] * push_count
    publisher.publish(sightings, datetime.now(UTC))  # the image is sent again
    assert list_buffered_sources(buffer).count(summary["source"]) == 1
