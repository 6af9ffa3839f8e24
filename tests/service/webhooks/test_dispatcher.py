import base64
import hmac
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from sqlalchemy import select

from hsgdet.graph_store.backup import restore_backup, write_backup
from hsgdet.graph_store.webhooks.tables import webhook_events
from hsgdet.service.webhooks.dispatcher import compute_retry_seconds
from hsgdet.service.webhooks.signing import build_signed_headers, decode_secret
from tests.support.doubles import encode_image, make_image, open_block_service
from tests.support.jobs import submit_job, wait_for_job
from tests.support.processes import wait_until
from tests.support.service import ServiceHarness

KEY = b"0123456789abcdef01234567"


class Receiver(ThreadingHTTPServer):
    """Records each request, and responds with `status`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RecordingHandler)
        self.status, self.requests = 204, []
        self.settings = {
            "webhook_url": f"http://127.0.0.1:{self.server_port}/hook?token=private",
            "webhook_secret": f"whsec_{base64.b64encode(KEY).decode()}",
        }

    def list_events(self):
        return [json.loads(body) for _, _, body in self.requests]


class RecordingHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, status = self.rfile.read(int(self.headers["content-length"])), self.server.status
        self.server.requests.append((self.path, self.headers, body))
        self.send_response(status)
        self.send_header("Location", "/redirected")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver(monkeypatch):
    for name in ("POLL_SECONDS", "FIRST_RETRY_SECONDS"):
        monkeypatch.setattr(f"hsgdet.service.webhooks.dispatcher.{name}", 0.02)
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def wait_until_delivered(receiver, store, count):
    def is_delivered():
        with store.connect() as connection:
            return len(receiver.requests) >= count and not connection.scalar(select(webhook_events))

    wait_until(is_delivered, 30, "the webhooks")


def test_two_servers_send_each_event_once_and_signed(files, store_env, receiver, tmp_path):
    options = receiver.settings | {"data_dir": tmp_path}
    with (
        open_block_service(files, **options) as (client, pipeline),
        open_block_service(files, **options),
    ):
        service = ServiceHarness(client, pipeline)
        service.learn_classes(lighthouse=range(6))
        job = wait_for_job(client, submit_job(client, encode_image(make_image())))
        wait_until_delivered(receiver, pipeline.store, 2)
        class_id = service.get_class_id("lighthouse")
    events = {event["type"]: event["data"] for event in receiver.list_events()}
    assert len(receiver.requests) == 2 and events["job.finished"] == job
    expected = {"id": class_id, "name": "lighthouse", "origin": "discovered"}
    assert expected.items() <= events["class.created"].items()
    for _, headers, body in receiver.requests:
        content = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        signature = base64.b64encode(hmac.digest(KEY, content, "sha256")).decode()
        assert headers["webhook-signature"] == f"v1,{signature}"


@pytest.mark.parametrize("status", [500, 307])
def test_failed_delivery_is_retried_after_a_restart(files, receiver, tmp_path, caplog, status):
    caplog.set_level("INFO")
    receiver.status = status
    with open_block_service(files, data_dir=tmp_path, **receiver.settings) as (client, _):
        client.post("/vocabulary", json={"name": "silo"}).raise_for_status()
        wait_until(lambda: len(receiver.requests) >= 2, 30, "a retry")
    receiver.status, failed_count = 200, len(receiver.requests)
    with open_block_service(files, data_dir=tmp_path, **receiver.settings) as (_, pipeline):
        wait_until_delivered(receiver, pipeline.store, failed_count + 1)
    assert len(receiver.requests) == failed_count + 1
    assert len({(path, h["webhook-id"], body) for path, h, body in receiver.requests}) == 1
    assert f"status {status}" in caplog.text and "private" not in caplog.text


def test_restored_classes_are_not_reported_as_new(files, receiver, tmp_path):
    backup = tmp_path / "backup"
    with open_block_service(files, data_dir=tmp_path / "first") as (client, pipeline):
        client.post("/vocabulary", json={"name": "silo"}).raise_for_status()
        write_backup(pipeline.store, pipeline.buffer, backup)
    with open_block_service(files, data_dir=tmp_path, **receiver.settings) as (client, pipeline):
        restore_backup(backup, pipeline.store, pipeline.buffer, replace=False)
        client.post("/vocabulary", json={"name": "pond"}).raise_for_status()
        wait_until_delivered(receiver, pipeline.store, 1)
    assert [event["data"]["name"] for event in receiver.list_events()] == ["pond"]


def test_signature_matches_the_reference_libraries_test_vector():
    key = decode_secret("whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw")
    body = b'{"test": 2432232314}'
    headers = build_signed_headers(key, "msg_p5jXN8AQM9LWM0D4loKWxJek", 1614265330, body)
    assert headers["webhook-signature"] == "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="


def test_retry_delay_doubles_up_to_an_hour():
    assert [compute_retry_seconds(n) for n in (1, 2, 3, 13, 10**6)] == [1, 2, 4, 3600, 3600]
