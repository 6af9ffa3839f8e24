"""A real server with two HTTP processes and an inference process."""

import socket
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.support.doubles import encode_image, make_tile
from tests.support.jobs import BLOCKS, submit_job, wait_for_job
from tests.support.processes import build_post_header, wait_until
from tests.support.workers import PAUSE_FILE_NAME, run_block_server

IMAGE = encode_image(make_tile(0))
TIMEOUT_SECONDS = 120


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def list_children(server, factory_name):
    children = []
    for child in psutil.Process(server.process.pid).children():
        with suppress(psutil.NoSuchProcess):
            if factory_name in " ".join(child.cmdline()[-1:]):
                children.append(child)
    return children


@contextmanager
def suspend_process(process):
    process.suspend()
    try:
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED, TIMEOUT_SECONDS, "SIGSTOP")
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


@contextmanager
def connect_avoiding(server, other_process):
    """Yield a client whose requests reach the one HTTP process that is not `other_process`."""
    options = {"base_url": server.client.base_url, "timeout": TIMEOUT_SECONDS, "trust_env": False}
    with suspend_process(other_process), httpx.Client(**options) as client:
        yield client


def start_upload(client):
    """Send half of a request, and return its socket once it holds a queue slot."""
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), TIMEOUT_SECONDS)
    connection.sendall(build_post_header("/detect", len(IMAGE)) + IMAGE[:100])
    wait_until(lambda: count_in_progress(client), TIMEOUT_SECONDS, "the upload")
    return connection


def count_in_progress(client):
    return client.get("/stats").json()["requests"]["in_progress"]


def list_listening_addresses(process):
    listening = [c for c in process.net_connections("inet") if c.status == psutil.CONN_LISTEN]
    named = [c for c in process.net_connections("unix") if c.laddr]
    return {connection.laddr for connection in listening + named}


def check_shared_state(server, first, second):
    with connect_avoiding(server, second) as client:
        client.post("/detect", content=IMAGE).raise_for_status()
    for index, (editor, reader) in enumerate([(first, second), (second, first)]):
        with connect_avoiding(server, reader) as client:
            edit = client.post("/vocabulary", json={"name": ["silo", "pond"][index]})
        with connect_avoiding(server, editor) as client:
            reply = client.post("/detect", content=IMAGE).raise_for_status().json()
        assert reply["vocabulary_version"] == edit.raise_for_status().json()["version"]
        assert "airplane" in [d["label"] for d in reply["results"][0]["detections"]]
    inference = server.get("/stats")["inference"]
    assert (inference["images"], inference["slices"], inference["max_batch"]) == (3, 6, 4)
    metrics = server.client.get("/metrics").text
    assert 'seconds_count{method="POST",route="/detect",status="2xx"} ' in metrics
    assert "hsgdet_images_total 3.0" in metrics


def check_http_process_restart(server, first, second):
    with connect_avoiding(server, second) as client:
        upload = start_upload(client)
    with upload, connect_avoiding(server, first) as client:
        assert client.post("/detect", content=IMAGE).status_code == 503
        first.kill()
        wait_until(lambda: not count_in_progress(client), TIMEOUT_SECONDS, "the slot's release")
    with connect_avoiding(server, second) as client:
        client.post("/detect", content=IMAGE).raise_for_status()
        stats = client.get("/stats").json()
    assert (stats["inference"]["images"], stats["requests"]["refused"]) == (4, 1)


def check_inference_process_restart(server, client, pause_file):
    [inference] = list_children(server, "inference_process")
    pause_file.touch()
    with suspend_process(inference):
        job_url = submit_job(client)
        wait_until(lambda: client.get(job_url).json()["status"] == "running", 60, "the job")
        inference.kill()
    wait_until(lambda: client.get("/readyz").status_code == 503, TIMEOUT_SECONDS, "the outage")
    response = client.post("/detect", content=IMAGE)
    assert (response.status_code, "being restarted" in response.text) == (503, True)
    pause_file.unlink()
    wait_until(lambda: client.get("/readyz").is_success, TIMEOUT_SECONDS, "the restart")
    assert wait_for_job(client, job_url)["counts"] == {"unknown": len(BLOCKS)}
    client.post("/detect", content=IMAGE).raise_for_status()


def test_processes_share_state_are_restarted_and_exit_with_their_parent(embedded_env):
    """One test, since starting the processes is slow."""
    pause_file = Path(embedded_env["HSGDET_DATA_DIR"], PAUSE_FILE_NAME)
    with run_block_server(embedded_env | {"HSGDET_MAX_QUEUE": "1"}, 2) as server:
        server.client.headers["Connection"] = "close"
        first, second = list_children(server, "HttpProcess")
        check_shared_state(server, first, second)
        check_http_process_restart(server, first, second)
        check_inference_process_restart(server, server.client, pause_file)

        children = psutil.Process(server.process.pid).children(recursive=True)
        addresses = set().union(*map(list_listening_addresses, children))
        assert addresses == {("127.0.0.1", server.client.base_url.port)}
        server.process.kill()
        wait_until(lambda: not any(map(is_running, children)), TIMEOUT_SECONDS, "the children")


def test_sigterm_closes_the_port_and_finishes_running_requests(embedded_env):
    def is_port_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.client.base_url.port)) != 0

    with run_block_server(embedded_env, 2) as server, start_upload(server.client) as upload:
        parent = psutil.Process(server.process.pid)
        children = parent.children()
        for process in (parent, *children):  # as a service manager does
            process.terminate()
        wait_until(is_port_closed, TIMEOUT_SECONDS, "the port to close")
        upload.sendall(IMAGE[100:])
        assert upload.makefile("rb").readline() == b"HTTP/1.1 200 OK\r\n"
        assert server.process.wait(TIMEOUT_SECONDS) == 0
    assert not any(map(is_running, children))
