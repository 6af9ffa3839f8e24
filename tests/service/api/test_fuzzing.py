"""No request produces a 500 response."""

import json

import numpy as np
import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st

from tests.integration.test_old_formats import read_fixture
from tests.support.doubles import make_image, open_block_service
from tests.support.rasters import IMAGE_ENCODERS, UTM, encode_tiff

JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 30)
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.sampled_from(["seed", "merged", "rejected", "removed", "0001-01-01T00:00:00+09:00"]),
    lambda values: st.lists(values, max_size=4),
    max_leaves=4,
)
ROUNDS = 25
SHARING = settings(suppress_health_check=list(HealthCheck))


@pytest.fixture
def populated_service(service):
    service.learn_classes(lighthouse=range(6), silo=range(10, 15))
    return service


def test_schema_generated_requests_never_return_500(populated_service):
    schema = schemathesis.openapi.from_dict(populated_service.client.get("/openapi.json").json())
    operations = [result.ok() for result in schema.get_all_operations()]
    client, statuses = populated_service.client, set()
    for operation in operations:
        modes = [
            operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode
        ]

        @settings(SHARING, max_examples=8)
        @given(case=st.one_of(modes))
        def send(case):
            try:
                sent = requests.Request(**case.as_transport_kwargs("http://localhost")).prepare()
            except (AttributeError, TypeError, ValueError):
                reject()  # no client could send it
            response = client.request(
                sent.method, sent.url, content=sent.body, headers=sent.headers
            )
            statuses.add(response.status_code)

        send()
    assert len(operations) > 30
    assert {200, 404, 422} <= statuses
    assert max(statuses) < 500


def list_json_locations(node):
    children = node.items() if isinstance(node, dict) else enumerate(node[:20])
    for key, child in children:
        yield node, key
        if isinstance(child, dict | list):
            yield from list_json_locations(child)


@settings(SHARING, max_examples=80)
@given(data=st.data())
def test_mutated_export_is_imported_or_rejected(service, data):
    export = json.loads(read_fixture("export-2"))
    export["fingerprint"] = service.pipeline.files.fingerprint
    node, key = data.draw(st.sampled_from(list(list_json_locations(export))))
    node[key] = data.draw(JSON_VALUES)
    response = service.client.post("/vocabulary/import", content=json.dumps(export))
    assert response.status_code in (200, 409, 422)
    assert service.post_tiles([1], learn=False)["results"][0]["detections"]
    assert service.client.get("/vocabulary/export").is_success
    if response.is_success and response.json()["changed"]:
        service.post_json("/vocabulary/undo", version=response.json()["version"])


@pytest.mark.parametrize("form", [*IMAGE_ENCODERS, "map"])
def test_image_with_corrupt_header_is_processed_or_rejected(files, tmp_path, form):
    small = make_image(64, 64, [(9, 9, 40, 30)], (0, 0, 255))
    original = IMAGE_ENCODERS[form](small) if form in IMAGE_ENCODERS else encode_tiff(small, **UTM)
    rng = np.random.default_rng(0)
    with open_block_service(files, data_dir=tmp_path, max_pixels=512**2) as (client, _):
        for _ in range(ROUNDS):
            corrupted = np.frombuffer(original, np.uint8).copy()
            corrupted[rng.integers(0, min(len(original), 400), 2)] = rng.integers(0, 256, 2)
            status = client.post("/detect", content=corrupted.tobytes()).status_code
            assert status in (200, 413, 415, 422)
