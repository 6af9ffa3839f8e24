import shutil

import pytest
from typer.testing import CliRunner

from hsgdet.service.cli.app import app
from hsgdet.service.settings import Settings
from hsgdet.service.stores import get_embedded_database_path, open_stores
from tests.support.servers import run_redis


def run_doctor(*arguments, **env):
    result = CliRunner().invoke(app, ["doctor", *arguments], env=env, catch_exceptions=False)
    rows = (line.split(maxsplit=2) for line in result.stdout.splitlines())
    faults = {subject: text for level, subject, text in rows if level == "fault"}
    assert result.exit_code == bool(faults)
    return faults


@pytest.fixture
def store(store_env, files):
    store, _ = open_stores(Settings(), files)
    yield store
    store.close()


def test_healthy_store_passes_and_newer_schema_fails(store):
    assert not run_doctor()
    with store.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    assert "upgrade hsgdet" in run_doctor()["schema"]


def test_doctor_creates_no_store(tmp_path):
    assert not run_doctor("--data-dir", str(tmp_path / "none"))
    assert not list(tmp_path.iterdir())


def test_each_fault_includes_a_fix(files, tmp_path, monkeypatch):
    shutil.copytree(files.directory, model := tmp_path / "model")
    (model / "weights.safetensors").write_bytes(files.weights_path.read_bytes()[:-99])
    get_embedded_database_path(Settings(data_dir=tmp_path)).write_text("not a database at all")
    usage = shutil.disk_usage(tmp_path)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    faults = run_doctor(f"--model={model}", f"--data-dir={tmp_path}", HSGDET_CLIP_DIR=str(tmp_path))
    assert "copy it again" in faults["weights"]
    assert "restore a backup" in faults["database"]
    assert "open_clip_model.safetensors" in faults["CLIP"]
    assert "free some" in faults["disk"]


def test_non_durable_redis_is_a_note_that_names_the_settings(server_env):
    with run_redis("--appendonly", "no") as (_, url):
        result = CliRunner().invoke(app, ["doctor"], env=server_env | {"HSGDET_REDIS_URL": url})
    [line] = (line for line in result.stdout.splitlines() if line.split()[1] == "buffer")
    assert line.startswith("note") and "--appendonly yes --appendfsync always" in line
