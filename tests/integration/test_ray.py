"""Two Ray nodes on loopback, over one Postgres and one Redis."""

import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from hsgdet.model.data.datasets import load_split
from tests.support.doubles import encode_image
from tests.support.processes import (
    HSGDET,
    build_post_header,
    find_free_port,
    run_process,
    run_server,
    wait_until,
)

NODE_RESOURCES = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 200_000_000}
RAY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # With this off, Ray uses 127.0.0.1 as its address, and does not probe for another.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
}
# What release 0.4 leaves behind after SIGKILL: a proxy, and an application behind it.
START_OLD_RELEASE = """
import sys, ray
from ray import serve
ray.init(sys.argv[1])
serve.start("HeadOnly", {"host": "127.0.0.1", "port": int(sys.argv[2])})
serve.run(serve.deployment(lambda request: "old", name="Api").bind(), name="hsgdet")
"""
PRINT_APPLICATIONS = """
import sys, ray
from ray import serve
ray.init(sys.argv[1], log_to_driver=False)
print(list(serve.status().applications))
"""


@pytest.fixture
def cluster(monkeypatch):
    for name, value in RAY_ENV.items():
        monkeypatch.setenv(name, value)
    utilities = pytest.importorskip("ray.cluster_utils", reason="needs the 'ray' extra")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # Without this file, a head node queries cloud metadata endpoints to detect its provider,
        # even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        nodes = utilities.Cluster(shutdown_at_exit=False)
        try:
            with monkeypatch.context() as patch:
                patch.setenv("HOME", home)
                patch.setenv("RAY_TMPDIR", home)
                nodes.add_node(**NODE_RESOURCES, include_dashboard=False)
                nodes.add_node(**NODE_RESOURCES)
            yield nodes
        finally:
            nodes.shutdown()


def list_processes(node):
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    return [raylet, *raylet.children(recursive=True)]


def list_replicas(node):
    return [p for p in list_processes(node) if "ServeReplica:hsgdet" in " ".join(p.cmdline())]


def run_driver(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.check_output(command, text=True).strip()


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def request_detections(server, image):
    return [(d["label"], d["box"], d["score"]) for d in server.detect(image, learn=False)]


def read_image_count(server):
    return float(
        re.search("^hsgdet_images_total (.*)", server.client.get("/metrics").text, re.M)[1]
    )


def run_job(server, scene, on_submitted=lambda url: None):
    response = server.client.post("/jobs?learn=false", content=scene).raise_for_status()
    on_submitted(url := response.headers["location"])
    wait_until(lambda: server.client.get(url).text.count('"status":"done"'), 180, "the job")
    detections = server.get(f"{url}/detections?limit=10000")["detections"]
    known = sorted((d["box"], d["label"]) for d in detections if d["status"] == "known")
    return server.get(url)["image"]["windows"], known


def terminate_during_upload(server, image):
    """Send SIGTERM while `image` is half uploaded, and return the response's status line."""
    port, middle = server.client.base_url.port, len(image) // 2
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(build_post_header("/detect?learn=false", len(image)) + image[:middle])
        # The route runs before the body is complete, so nothing buffers the whole upload.
        wait_until(lambda: server.get("/stats")["requests"]["in_progress"], 30, "the request")
        server.process.terminate()
        wait_until(lambda: not is_listening(port), 30, "the port to close")
        client.sendall(image[middle:])
        return client.makefile("rb").readline().strip()


def terminate_during_deployment(command, env):
    """Send SIGTERM while waiting for a replica that no node can fit, and return the exit status."""
    with run_process(command, env | {"HSGDET_THREADS": "64"}, stderr=subprocess.PIPE) as process:
        assert any(b"waiting for 2 replicas" in line for line in process.stderr)
        process.terminate()
        process.communicate(timeout=60)
        return process.returncode


def test_cluster_matches_single_process_and_tolerates_node_failure(
    data, server_env, tmp_path, cluster
):
    """One test, since starting a cluster is slow."""
    tile = load_split(data / "nwpu", "val")[0]
    image = tile.path.read_bytes()
    scene = encode_image(np.tile(tile.read_pixels()[:500, :400], (14, 1, 1)), "JPEG", quality=90)
    with run_server({"HSGDET_DATA_DIR": str(tmp_path / "alone"), "HSGDET_THREADS": "1"}) as alone:
        expected, expected_job = request_detections(alone, image), run_job(alone, scene)

    run_driver(START_OLD_RELEASE, cluster.address, old_port := find_free_port())
    assert is_listening(old_port)
    env = server_env | {"HSGDET_DATA_DIR": str(tmp_path / "shared"), "HSGDET_THREADS": "1"}
    env |= {"HSGDET_RAY_MIN_REPLICAS": "2", "HSGDET_RAY_MAX_REPLICAS": "2"}
    command = [HSGDET, "serve", f"--ray={cluster.address}"]
    head_node, worker_node = cluster.list_all_nodes()
    with run_server(env, command) as server:
        assert not is_listening(old_port)
        [head_replica], [worker_replica] = list_replicas(head_node), list_replicas(worker_node)
        assert request_detections(server, image) == expected != []

        with run_server(env, command) as second:
            assert terminate_during_upload(second, image) == b"HTTP/1.1 200 OK"
            assert second.process.wait(60) == 0
        assert terminate_during_deployment(command, env) == 0
        assert list_replicas(head_node) + list_replicas(worker_node) == [
            head_replica,
            worker_replica,
        ]
        assert {read_image_count(server) for _ in range(10)} == {1}

        def kill_worker_node(url):
            wait_until(lambda: server.get(url)["progress"] > 0, 60, "the job's first row")
            assert server.get(url)["status"] == "running"
            for process in list_processes(worker_node):
                with suppress(psutil.NoSuchProcess):
                    process.kill()

        assert run_job(server, scene, kill_worker_node) == expected_job
    assert server.process.returncode == 0
    # Ray can also print a notice of the killed node.
    assert "[]" in run_driver(PRINT_APPLICATIONS, cluster.address).splitlines()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_ends_a_connection_attempt(server_env, signal_number):
    pytest.importorskip("ray", reason="needs the 'ray' extra")
    with socket.create_server(("127.0.0.1", 0)) as silent_head:
        silent_head.settimeout(120)
        command = [HSGDET, "serve", f"--ray=127.0.0.1:{silent_head.getsockname()[1]}"]
        with run_process(command, server_env | RAY_ENV) as process, silent_head.accept()[0]:
            process.send_signal(signal_number)
            assert process.wait(20) == -signal_number
