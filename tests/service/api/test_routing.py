import re

import pytest

from tests.support.doubles import open_block_service


@pytest.fixture(scope="module")
def client(files, tmp_path_factory):
    with open_block_service(files, data_dir=tmp_path_factory.mktemp("data")) as (client, _):
        yield client


def test_every_route_rejects_an_unknown_query_parameter(client):
    paths = client.get("/openapi.json").json()["paths"] | {"/": ["get"], "/openapi.json": ["get"]}
    assert len(paths) > 20
    for path, methods in paths.items():
        for method in methods:
            response = client.request(method, re.sub("{.*?}", "1", path), params={"limt": 1})
            assert response.status_code == 422, (method, path)
            assert "limt: unknown query parameter" in response.json()["detail"]


def test_error_lists_the_query_parameters_but_not_the_path_parameters(client):
    detail = client.get("/jobs/1/download?job_id=1&format=csv").json()["detail"]
    assert detail.startswith("job_id: unknown") and "format, " in detail
    assert detail.count("job_id") == 1
