"""A seeded mix of valid, malformed and abandoned requests, and the resources left in use."""

import random
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.support.processes import Server, build_post_header, wait_until

CLIENT_COUNT = 4
ROUND_COUNT = 5
SPOOLED_BYTES = 3 * 2**20
REQUEST_WEIGHTS = {
    "tile": 30,
    "annotated_image": 3,
    "job": 1,
    "truncated_image": 10,
    "invalid_image": 10,
    "aborted_upload": 6,
    "unread_response": 5,
    "poll": 30,
    "edit": 5,
}


def send_request(server: Server, tiles: list[bytes], seed: int) -> str:
    rng, client = random.Random(seed), server.client
    [kind], tile = (
        rng.choices(list(REQUEST_WEIGHTS), list(REQUEST_WEIGHTS.values())),
        rng.choice(tiles),
    )
    route = rng.choice(["/detect", "/jobs"])
    if kind in ("aborted_upload", "unread_response"):
        truncated_request = build_post_header(route, 2 * SPOOLED_BYTES) + bytes(
            rng.randrange(SPOOLED_BYTES)
        )
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
            connection.sendall(
                truncated_request
                if kind == "aborted_upload"
                else build_post_header("/detect", len(tile)) + tile
            )
        return "abandoned"
    response = {
        "tile": lambda: client.post("/detect", files={"file": tile}),
        "annotated_image": lambda: client.post("/detect?format=png", content=tile),
        "job": lambda: client.post("/jobs", content=tile),
        "truncated_image": lambda: client.post("/detect", content=tile[: len(tile) // 2]),
        "invalid_image": lambda: client.post(
            route, files={"file": bytes(rng.randrange(SPOOLED_BYTES))}
        ),
        "poll": lambda: client.get(rng.choice(["/stats", "/vocabulary", "/metrics", "/none"])),
        "edit": lambda: client.patch("/vocabulary/2", json={"name": f"name {seed}"}),
    }[kind]()
    return str(response.status_code)


def measure_resources(server: Server, temporary_directory: Path) -> dict[str, float]:
    """Wait until the server is idle, then measure. `open_files` includes unlinked files."""

    def is_idle() -> bool:
        is_working = any(not job["expires_at"] for job in server.get("/jobs?limit=1000"))
        return not (is_working or server.get("/stats")["requests"]["in_progress"])

    wait_until(is_idle, 300, "the server to be idle")
    process = psutil.Process(server.process.pid)
    return {
        "megabytes": round(process.memory_info().rss / 1e6),
        "open_files": process.num_fds(),
        "temporary_bytes": sum(
            f.stat().st_size for f in temporary_directory.rglob("*") if f.is_file()
        ),
        "incomplete_job_directories": len(list(temporary_directory.parent.glob("data/jobs/*")))
        - len(server.get("/jobs?limit=1000")),
    }


def run_soak(
    server: Server, tiles: list[bytes], request_count: int, temporary_directory: Path
) -> dict[str, object]:
    outcomes, resources = Counter[str](), []
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        for round_index in range(ROUND_COUNT):
            seeds = range(round_index, request_count, ROUND_COUNT)
            outcomes.update(pool.map(lambda seed: send_request(server, tiles, seed), seeds))
            resources.append(measure_resources(server, temporary_directory))
    return {"outcomes": outcomes, "resources_by_round": resources}
