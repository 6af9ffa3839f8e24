import re
import subprocess
import sys

import pytest
from pydantic import ValidationError
from typer.testing import CliRunner

from hsgdet.service.cli.app import app
from hsgdet.service.settings import Settings
from tests.support.doubles import BLUE, encode_image, make_image, open_block_service
from tests.support.processes import HSGDET

UNKNOWN = encode_image(make_image(colour=BLUE))
PROBES = {"/healthz", "/readyz"}
DETECTION_OPERATIONS = {("post", "/detect"), ("post", "/preview"), ("post", "/jobs")}


def make_bearer_header(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture
def secured_client(files, tmp_path, monkeypatch):
    monkeypatch.setenv("HSGDET_API_KEY", "owner\r\n")
    monkeypatch.setenv("HSGDET_DETECT_KEYS", "feeder")
    monkeypatch.setenv("HSGDET_READ_KEYS", "viewer, guest,")
    with open_block_service(files, data_dir=tmp_path) as (client, _):
        yield client


@pytest.fixture
def keyless_client(files, tmp_path):
    with open_block_service(files, data_dir=tmp_path) as (client, _):
        yield client


def list_operations(client):
    paths = client.app.openapi()["paths"]
    operations = [
        (m, re.sub("{.*?}", "1", path)) for path in paths.keys() - PROBES for m in paths[path]
    ]
    assert {("get", "/crops/1"), ("get", "/jobs/1/download"), *DETECTION_OPERATIONS} < set(
        operations
    )
    return [*operations, ("get", "/openapi.json")]


def list_rejected_operations(client, status, headers):
    return {
        operation
        for operation in list_operations(client)
        if client.request(*operation, headers=headers).status_code == status
    }


@pytest.mark.parametrize(
    "headers",
    [
        {},
        make_bearer_header("owne"),
        make_bearer_header("owner1"),
        {"authorization": "Basic owner"},
        make_bearer_header(""),
    ],
)
def test_all_routes_but_probes_and_dashboard_require_a_key(secured_client, headers):
    assert list_rejected_operations(secured_client, 401, headers) == set(
        list_operations(secured_client)
    )
    assert all(secured_client.get(path).is_success for path in (*PROBES, "/", "/dashboard/main.js"))


def test_each_key_authorizes_only_its_routes(secured_client):
    write_operations = {
        operation for operation in list_operations(secured_client) if operation[0] != "get"
    } - {("post", "/detections/counts")}
    assert (
        list_rejected_operations(secured_client, 403, make_bearer_header("guest"))
        == write_operations
    )
    assert (
        list_rejected_operations(secured_client, 403, make_bearer_header("feeder"))
        == write_operations - DETECTION_OPERATIONS
    )
    assert not list_rejected_operations(
        secured_client, 403, make_bearer_header("owner")
    ) | list_rejected_operations(secured_client, 401, make_bearer_header("owner"))
    assert secured_client.post(
        "/detect", content=UNKNOWN, headers=make_bearer_header("feeder")
    ).is_success


def test_unauthenticated_body_is_not_parsed(secured_client):
    headers = {"content-type": "application/json"}
    assert secured_client.post("/vocabulary", content=b"{", headers=headers).status_code == 401


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://example.org"},
        {"origin": "http://localhost:1"},
        {"origin": "null"},
        {"host": "example.org"},
        {"host": "localhost.example.org"},
        {"host": "["},
        {"sec-fetch-site": "cross-site"},
    ],
)
def test_keyless_service_rejects_cross_site_requests(keyless_client, headers):
    assert list_rejected_operations(keyless_client, 403, headers) == set(
        list_operations(keyless_client)
    )


def test_cors_is_disabled_and_csp_is_set(secured_client):
    preflight_headers = {"origin": "https://example.org", "access-control-request-method": "POST"}
    for response in (
        secured_client.options("/detect", headers=preflight_headers),
        secured_client.get("/", headers=preflight_headers),
    ):
        assert not [name for name in response.headers if name.startswith("access-control")]
        assert "default-src 'self'" in response.headers["content-security-policy"]


def test_non_loopback_host_requires_a_key():
    result = CliRunner().invoke(app, ["serve", "--host", "0.0.0.0"])
    assert result.exit_code == 2
    assert "HSGDET_API_KEY" in result.output


@pytest.mark.parametrize("keys", [{"read_keys": "viewer"}, {"api_key": " "}])
def test_ineffective_key_settings_are_rejected(keys):
    with pytest.raises(ValidationError):
        Settings(**keys)


def test_500_response_omits_exception_text(files, tmp_path, monkeypatch):
    with open_block_service(files, data_dir=tmp_path) as (client, pipeline):
        monkeypatch.setattr(client._transport, "raise_server_exceptions", False)
        monkeypatch.setattr(pipeline.batcher, "submit", lambda _: (tmp_path / "private").open())
        response = client.post("/detect", content=UNKNOWN)
    assert (response.status_code, "private" in response.text) == (500, False)


@pytest.mark.parametrize("password", ["hush-a", "hush@hush", "hush/hush", "hush@hush:hush/x"])
def test_doctor_output_omits_passwords(server_env, password):
    env = {
        "HSGDET_DATABASE_URL": server_env["HSGDET_DATABASE_URL"].replace("@", f"x:{password}@"),
        "HSGDET_REDIS_URL": server_env["HSGDET_REDIS_URL"].replace("//", f"//:{password}@"),
    }
    output = CliRunner().invoke(app, ["doctor", "--model", "none"], env=env).output
    assert re.search("fault +database.*fault +buffer", output, re.DOTALL)
    assert "hush" not in output


def test_database_is_private_in_a_world_readable_directory(tmp_path):
    tmp_path.chmod(0o755)
    subprocess.run([HSGDET, "vocabulary", "--data-dir", tmp_path, "add", "silo"], check=True)
    assert (tmp_path / "hsgdet.sqlite").stat().st_mode & 0o077 == 0


def test_telemetry_is_disabled_before_onnx_runtime_loads():
    program = (
        "import os, sys; os.environ.pop('ORT_DISABLE_TELEMETRY');"
        "sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'onnxruntime'"
        " and print(os.environ['ORT_DISABLE_TELEMETRY'])); import hsgdet.service.detection.pipeline"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"1"]
