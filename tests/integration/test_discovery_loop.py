"""Real processes, shipped weights and real images of a class that the model was not trained on."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from hsgdet.model.data.datasets import load_split
from hsgdet.model.metrics import match_truth
from tests.support.processes import HSGDET, find_free_port, run_process, run_server, wait_until
from tests.support.scoring import DISCOVERY_IOU, request_predictions
from tests.support.servers import COMPOSE, COMPOSE_FILE, run_succeeds


def localize_command(command):
    """Adapt a Compose command to local executables and the loopback address."""
    return [
        {"hsgdet": HSGDET, "python": sys.executable, "0.0.0.0": "127.0.0.1"}.get(argument, argument)
        for argument in command
    ]


@contextmanager
def run_deployment(env):
    with ExitStack() as stack:
        server = stack.enter_context(run_server(env, localize_command(COMPOSE["api"]["command"])))
        api = psutil.Process(server.process.pid)
        if "HSGDET_REDIS_URL" in env:
            worker = psutil.Process(
                stack.enter_context(
                    run_process(localize_command(COMPOSE["worker"]["command"]), env)
                ).pid
            )
        else:
            [worker] = api.children()
        yield server, api, worker


def get_discovered_classes(server, version=None):
    listing = server.get(f"/vocabulary?version={version}" if version else "/vocabulary")
    return {c["id"]: c for c in listing["classes"] if c["origin"] == "discovered"}


def resolve_class_id(server, class_id):
    """Follow the redirects of merged classes."""
    response = server.client.get(f"/vocabulary/{class_id}", follow_redirects=True)
    return response.raise_for_status().json()["id"]


def count_handled_sightings(server):
    worker = server.get("/stats")["worker"]
    return worker["learned"] + worker["repeats"]


def has_exited(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def test_discovered_class_persists_after_sigkill_and_is_detected_in_other_images(data, server_env):
    stream = [image.path.read_bytes() for image in load_split(data / "wind_turbines", "train")]
    with run_deployment(server_env) as (server, api, worker):
        for image in stream[:80]:
            server.detect(image)
        server.wait_until_drained()
        wait_until(lambda: get_discovered_classes(server), 30, "a class to be served")
        version = server.get("/vocabulary")["version"]
        before = get_discovered_classes(server, version)
        worker.suspend()
        for image in stream[80:]:
            server.detect(image)
        pending, handled = (
            server.get("/stats")["buffer"]["pending"],
            count_handled_sightings(server),
        )
        assert pending > 0
        api.kill()
        worker.kill()

    with run_deployment(server_env) as (server, api, worker):
        server.wait_until_drained()
        wait_until(
            lambda: count_handled_sightings(server) > handled, 30, "the new version to be served"
        )
        assert count_handled_sightings(server) == handled + pending
        # The later sightings can rename a class or merge it into its duplicate.
        assert get_discovered_classes(server, version) == before
        after = get_discovered_classes(server)
        assert {resolve_class_id(server, class_id) for class_id in before} <= after.keys()
        matched_count = 0
        for image in load_split(data / "wind_turbines", "val"):
            predictions = request_predictions(server, image, "discovered")
            assert set(predictions.labels) <= {c["name"] for c in after.values()}
            matched_count += match_truth(
                predictions.boxes, predictions.scores, image.boxes, DISCOVERY_IOU
            ).sum()
        assert matched_count >= 20


def test_embedded_worker_is_restarted_and_exits_with_its_parent(embedded_env):
    with run_deployment(embedded_env) as (_, api, first):
        first.kill()
        wait_until(lambda: set(api.children()) - {first}, 30, "another worker")
        [second] = set(api.children()) - {first}
        api.kill()
        wait_until(lambda: has_exited(second), 30, "the worker to exit")
        assert has_exited(second)


def test_compose_health_checks_pass_on_real_servers(server_env):
    env = server_env | {"HSGDET_PORT": str(find_free_port())}
    api_check, worker_check = (
        localize_command(COMPOSE[name]["healthcheck"]["test"][1:]) for name in ("api", "worker")
    )
    assert not run_succeeds(api_check, env=os.environ | env)
    assert not run_succeeds(worker_check, env=os.environ | env)
    with run_deployment(env):
        assert run_succeeds(api_check, env=os.environ | env)
        wait_until(lambda: run_succeeds(worker_check, env=os.environ | env), 60, "a healthy worker")


def test_compose_file_is_valid_and_publishes_only_the_api_on_loopback():
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose")
    secrets = {"HSGDET_API_KEY": "key", "POSTGRES_PASSWORD": "password"}
    command = [
        "docker-compose",
        "-f",
        COMPOSE_FILE,
        "--profile",
        "gpu",
        "config",
    ]
    subprocess.run(command, env=os.environ | secrets, check=True, stdout=subprocess.DEVNULL)
    ports = {name: service["ports"] for name, service in COMPOSE.items() if "ports" in service}
    assert ports == {"api": ["127.0.0.1:8000:8000"], "api-gpu": ["127.0.0.1:8001:8000"]}
