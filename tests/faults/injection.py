"""Fault injectors. Each acts only on the test deployment's own processes, by process id."""

import socket
import subprocess
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

import psutil
import psycopg

from hsgdet.graph_store.buffer import connect_redis
from hsgdet.graph_store.sightings.sighting import BufferEntry, Sighting
from hsgdet.service.stores import open_buffer, open_store
from tests.support.processes import build_post_header, wait_until


def build_faults(deployment):
    """Return the fault injectors by name. Each takes a `random.Random`."""
    targets = {"the API": deployment.apis[0], "the worker": deployment.worker} | deployment.stores
    faults = {
        "abandon an upload": partial(_abandon_upload, deployment),
        "push malformed entries": partial(_push_malformed_entries, deployment),
    }
    for name, target in targets.items():
        faults[f"kill {name}"] = lambda _, target=target: target.kill()
        committer = deployment.apis[0] if name == "the API" else deployment.worker
        faults[f"kill {name} after a commit"] = partial(_kill_after_commit, committer, target)
        faults[f"fill the disk of {name}"] = partial(_fill_disk, target)
    if deployment.stores:
        faults["drop the stores' connections"] = partial(_drop_connections, deployment.settings)
    return faults


def _kill_after_commit(committer, target, _):
    process = psutil.Process(committer.process.pid)
    committer.breakpoint_file.touch()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED, 30, "a commit")
    target.kill()
    with suppress(psutil.NoSuchProcess):
        process.resume()


def limit_file_size(target, size):
    """With a limit of 0 every write to a file fails, as on a full disk, and no mount is needed."""
    for process in target.list_processes():
        command = ["prlimit", f"--pid={process.pid}", f"--fsize={size}:"]
        subprocess.run(command, user=target.user, capture_output=True)  # it may have exited


def _fill_disk(target, rng):
    limit_file_size(target, 0)
    time.sleep(rng.uniform(0.3, 1))
    for _ in range(2):  # the second time, for any child that was started during the first
        limit_file_size(target, "unlimited")


def _drop_connections(settings, _):
    connect_redis(settings.redis_url.get_secret_value()).client_kill_filter(_type="normal")
    with psycopg.connect(settings.database_url.get_secret_value()) as connection:
        connection.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )


def _abandon_upload(deployment, rng):
    route = rng.choice(["/detect", "/jobs", "/vocabulary/import"])
    with socket.create_connection(("127.0.0.1", deployment.clients[0].base_url.port)) as connection:
        connection.sendall(build_post_header(route, 9_000_000) + bytes(rng.randrange(3_000_000)))


def _push_malformed_entries(deployment, rng):
    invalid_sighting = Sighting(
        source="0" * 64, box=(0, 0, 9, 9), score=1, parent_id=1, embedding=b"odd", window=b"",
        window_box=(0, 0, 9, 9), window_scale=1, seen_at=datetime.now(UTC),
    )  # fmt: skip
    entry = BufferEntry(fingerprint="", sighting=invalid_sighting).model_dump_json().encode()
    store = open_store(deployment.settings)
    open_buffer(deployment.settings, store).push([rng.randbytes(99), entry, entry[:50], b""])
    store.close()
