"""The cost of finished jobs: their import from files, idle CPU, and `GET /jobs`.

Usage: python -m benchmarks.jobs
"""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.processes import run_server

FIXTURE = Path(__file__).parents[1] / "tests" / "fixtures" / "job-1"
IDLE_SECONDS = 20


def measure_idle_server(job_count: int) -> str:
    with tempfile.TemporaryDirectory() as directory:
        for number in range(job_count):
            shutil.copytree(FIXTURE, Path(directory, "jobs", f"{number:032x}"))
        with run_server({"HSGDET_DATA_DIR": directory}, stderr=subprocess.DEVNULL) as server:
            process = psutil.Process(server.process.pid)
            start_seconds = sum(process.cpu_times()[:2])
            time.sleep(5)  # past the first scan of the directory
            process.cpu_percent()
            time.sleep(IDLE_SECONDS)
            idle_percent, response = process.cpu_percent(), server.client.get("/jobs")
    return (
        f"start {start_seconds:.1f} CPU s, idle {idle_percent:.1f}% of a core, "
        f"list {len(response.content) / 1000:.0f} kB in {response.elapsed.total_seconds():.3f} s"
    )


if __name__ == "__main__":
    for count in (0, 5000):
        print(f"{count} jobs: {measure_idle_server(count)}", flush=True)
