"""A short soak test. It checks file descriptors and disk use, but not memory or latency."""

from tests.faults.load import make_encoded_image
from tests.support.processes import Server
from tests.support.soak import CLIENT_COUNT, run_soak


def test_malformed_and_abandoned_requests_leak_no_resources(open_deployment, tmp_path):
    deployment = open_deployment("embedded")
    server = Server(deployment.apis[0].process, deployment.clients[0])
    report = run_soak(
        server, [make_encoded_image(seed) for seed in range(9)], 400, tmp_path / "temporary"
    )
    assert report["outcomes"].keys() == {"200", "202", "404", "415", "422", "abandoned"}
    first, *_, last = report["resources_by_round"]
    # The connection pools may still be filling.
    assert last["open_files"] <= first["open_files"] + 3 * CLIENT_COUNT
    assert (last["temporary_bytes"], last["incomplete_job_directories"]) == (0, 0)
