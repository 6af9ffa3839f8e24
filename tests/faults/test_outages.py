from concurrent.futures import ThreadPoolExecutor

import psutil
import rasterio

from tests.faults.injection import limit_file_size
from tests.faults.load import SCENE_BLOCKS, make_encoded_image
from tests.support.processes import wait_until


def post_detect(deployment, seed):
    response = (
        deployment.clients[0].post("/detect", content=make_encoded_image(seed)).raise_for_status()
    )
    [result] = response.json()["results"]
    assert len(result["detections"]) == 1
    return " ".join(result["warnings"])


def get_learned_count(deployment):
    return deployment.get("/stats")["worker"]["learned"]


def test_detection_continues_during_store_outages_and_learning_resumes(open_deployment):
    deployment = open_deployment("servers")
    wait_until(lambda: deployment.get("/stats")["worker"]["healthy"], 30, "the worker")
    original_processes = [service.process for service in deployment.processes]
    check_outage(deployment, "redis", seed=1, buffered_count=0)
    check_outage(deployment, "postgres", seed=3, buffered_count=1)
    assert [service.process for service in deployment.processes] == original_processes


def check_outage(deployment, store, seed, buffered_count):
    client, learned_count = deployment.clients[0], get_learned_count(deployment)
    deployment.stores[store].kill()
    wait_until(lambda: "not learned" in post_detect(deployment, seed), 5, "a warning")
    assert client.get("/vocabulary").is_success
    assert client.get("/readyz").is_success
    wait_until(lambda: "store_up 0.0" in client.get("/metrics").text, 5, "the metric")
    deployment.stores[store].ensure_running()
    wait_until(lambda: not post_detect(deployment, seed + 1), 10, "recovery")
    deployment.wait_until_drained()
    assert get_learned_count(deployment) == learned_count + buffered_count + 1


def test_full_disk_rejects_jobs_with_507_and_detection_continues(open_deployment):
    deployment = open_deployment("embedded")
    limit_file_size(deployment.apis[0], 0)
    assert "not learned" in post_detect(deployment, 1)
    response = deployment.clients[0].post("/jobs", content=make_encoded_image(2))
    assert (response.status_code, "disk is full" in response.text) == (507, True)
    assert not list(deployment.settings.data_dir.glob("jobs/*"))
    limit_file_size(deployment.apis[0], "unlimited")
    assert not post_detect(deployment, 3)


def test_sigterm_completes_accepted_requests_and_jobs_resume(open_deployment):
    deployment = open_deployment("embedded", 0.3)
    api, client = deployment.apis[0], deployment.clients[0]
    job_url = client.post("/jobs", content=make_encoded_image(0, 2800, SCENE_BLOCKS)).headers[
        "location"
    ]
    with ThreadPoolExecutor(6) as pool:
        responses = [pool.submit(post_detect, deployment, seed) for seed in range(1, 7)]
        wait_until(lambda: deployment.get("/stats")["requests"]["in_progress"] == 6, 10, "requests")
        for service in (api, deployment.worker):
            service.process.terminate()
        assert [response.result() for response in responses] == [""] * 6
    for service in (api, deployment.worker):
        service.process.join(30)
        assert service.process.exitcode == 0
    deployment.restart_processes()
    wait_until(lambda: deployment.get(job_url)["status"] == "done", 30, "the job")
    deployment.wait_until_drained()
    assert get_learned_count(deployment) == 6 + len(SCENE_BLOCKS)


def test_scene_that_exhausts_memory_fails_only_its_job(open_deployment):
    deployment = open_deployment("embedded")
    client, api = deployment.clients[0], psutil.Process(deployment.apis[0].process.pid)
    layout = {"width": 8192, "height": 8192, "count": 3, "dtype": "float32", "blockysize": 8192}
    with rasterio.MemoryFile() as file:
        file.open(driver="GTiff", compress="zstd", **layout).close()
        scene = file.read()
    post_detect(deployment, 1)
    api.rlimit(psutil.RLIMIT_DATA, [api.memory_info().data + 300 * 2**20] * 2)
    job_url = client.post("/jobs", content=scene).raise_for_status().headers["location"]
    wait_until(lambda: deployment.get(job_url)["expires_at"], 60, "the job")
    assert "ran out of memory" in deployment.get(job_url)["error"]
    post_detect(deployment, 2)
