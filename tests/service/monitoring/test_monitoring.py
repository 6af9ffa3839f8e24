import json
import logging
import threading
from unittest.mock import Mock

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hsgdet.graph_store.buffer import RedisBuffer, connect_redis
from hsgdet.graph_store.errors import StoreError
from hsgdet.graph_store.worker_status import Progress, WorkerStatus, write_worker_status
from hsgdet.service.monitoring import prometheus
from hsgdet.service.monitoring.logs import configure_json_logging
from tests.support.processes import wait_until


def scrape_samples(service):
    families = text_string_to_metric_families(service.client.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def test_metrics_count_the_api_and_the_worker(service):
    assert scrape_samples(service)["hsgdet_worker_up",] == 0
    write_worker_status(service.pipeline.store, WorkerStatus())
    service.learn_classes(silo=[*range(5), 0])
    samples = scrape_samples(service)
    assert samples["hsgdet_images_total",] == samples["hsgdet_detections_total", "unknown"] == 6
    assert (samples["hsgdet_worker_learned_total",], samples["hsgdet_worker_repeats_total",]) == (
        5,
        1,
    )
    assert samples["hsgdet_classes", "discovered"] == samples["hsgdet_worker_up",] == 1


def test_metrics_report_worker_error_and_reembedding_progress(service):
    status = WorkerStatus(error="cannot download CLIP", reembedding=Progress(30, 100))
    write_worker_status(service.pipeline.store, status)
    samples = scrape_samples(service)
    assert (samples["hsgdet_worker_up",], samples["hsgdet_reembedding_remaining",]) == (0, 70)


def test_label_cardinality_is_independent_of_request_paths(service):
    def request_missing_paths(number):
        for path in (f"/vocabulary/{900 + number}", f"/nowhere/{number}", f"/jobs/{number}"):
            service.client.get(path)
        return scrape_samples(service).keys()

    request_missing_paths(0)
    assert request_missing_paths(1) == request_missing_paths(2)


def test_request_metric_separates_methods_with_bounded_cardinality(service):
    service.client.get("/jobs")
    service.client.post("/jobs")
    for method in ("BREW", "PURGE"):
        service.client.request(method, "/jobs")
    methods = {
        key[1] for key in scrape_samples(service) if key[0] == "hsgdet_request_seconds_count"
    }
    assert methods == {"GET", "POST", "other"}


@pytest.mark.parametrize("fault", ["refused", "unexpected error", "no response"])
def test_store_outage_is_reported_and_keeps_the_process_metrics(service, monkeypatch, fault):
    service.post_tiles([0])
    before, recovered = scrape_samples(service), threading.Event()
    count_pending = {
        "refused": RedisBuffer(connect_redis("unix:///nonexistent/redis"), "x").count_pending,
        "unexpected error": Mock(side_effect=StoreError("the schema is from a newer release")),
        "no response": lambda: recovered.wait(60) and 0,
    }[fault]
    with monkeypatch.context() as patch:
        patch.setattr(prometheus, "_STORE_TIMEOUT_SECONDS", 0.2)
        patch.setattr(service.pipeline.buffer, "count_pending", count_pending)
        during = scrape_samples(service)
        recovered.set()
    assert (before["hsgdet_store_up",], during["hsgdet_store_up",]) == (1, 0)
    process_keys = [
        ("hsgdet_images_total",),
        ("hsgdet_slices_total",),
        ("hsgdet_batches_total",),
        ("hsgdet_max_batch",),
        ("hsgdet_requests_in_progress",),
        ("hsgdet_requests_refused_total",),
        ("hsgdet_detections_total", "unknown"),
        ("hsgdet_sightings_total", "buffered"),
        ("hsgdet_stage_seconds_total", "network"),
        ("hsgdet_stage_seconds_total", "read"),
    ]
    assert [during[key] for key in process_keys] == [before[key] for key in process_keys]
    assert ("hsgdet_worker_up",) not in during
    assert scrape_samples(service)["hsgdet_store_up",] == 1


def test_timeline_reports_activity_between_samples(service):
    wait_until(lambda: service.get("/stats/timeline"), 10, "a first sample")
    [idle] = service.get("/stats/timeline")
    service.post_tiles([0, 1])
    later = f"/stats/timeline?after={idle['time']}"
    wait_until(lambda: service.get(later), 10, "another sample")
    [busy] = service.get(later)
    assert (idle["tiles_a_second"], idle["latency_p50"]) == (0, None)
    assert (busy["unknown_share"], busy["pending"]) == (0.5, 2) and busy["latency_p50"] > 0


@pytest.fixture
def isolated_log_handlers(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.getLogger("hsgdet"), "level", logging.INFO)
    logging.getLogger("hsgdet").setLevel(logging.INFO)
    yield
    logging.captureWarnings(False)


def test_log_line_is_json_with_request_id(service, isolated_log_handlers, capsys):
    configure_json_logging()
    response = service.client.get('/x%0A{"level":"塔"}', headers={"X-Request-ID": "trace-7"})
    unusable = service.client.get("/healthz", headers={"X-Request-ID": "<b>"})
    [line] = map(json.loads, capsys.readouterr().err.splitlines())
    assert (line["path"], line["status"]) == ('/x\n{"level":"塔"}', 404)
    assert line["request_id"] == response.headers["x-request-id"] == "trace-7"
    assert unusable.headers["x-request-id"].isalnum()
