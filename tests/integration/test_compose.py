"""The environment that `docker-compose config` resolves for each container."""

import os
import shutil
import subprocess

import pytest
import yaml

from hsgdet.service.settings import Settings
from tests.support.servers import COMPOSE_FILE

SETTING_NAMES = {"HSGDET_CLIP_DIR", *(f"HSGDET_{name.upper()}" for name in Settings.model_fields)}
KEY_NAMES = {"HSGDET_API_KEY", "HSGDET_DETECT_KEYS", "HSGDET_READ_KEYS"}
FIXED_NAMES = {
    f"HSGDET_{name}"
    for name in ("CACHE_DIR", "DATABASE_URL", "DATA_DIR", "DEVICE", "HOST", "PORT", "REDIS_URL")
}
SERVICES = ("api", "api-gpu", "worker", "worker-gpu")


def resolve_environments(directory, variables):
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose")
    shutil.copy(COMPOSE_FILE, directory)
    lines = (f"{name}={value}\n" for name, value in variables.items())
    (directory / ".env").write_text("".join(["POSTGRES_PASSWORD=password\n", *lines]))
    env = {name: value for name, value in os.environ.items() if name not in SETTING_NAMES}
    command = ["docker-compose", "--profile=gpu", "config"]
    output = subprocess.check_output(command, cwd=directory, env=env)
    services = yaml.safe_load(output)["services"]
    return {name: services[name]["environment"] for name in SERVICES}


def test_every_setting_in_the_env_file_reaches_the_containers_unless_it_is_fixed(tmp_path):
    environments = resolve_environments(tmp_path, dict.fromkeys(SETTING_NAMES, "custom"))
    passed = {
        service: {name for name, value in environment.items() if value == "custom"}
        for service, environment in environments.items()
    }
    assert passed["api"] == passed["api-gpu"] == SETTING_NAMES - FIXED_NAMES
    assert passed["worker"] == passed["worker-gpu"] == SETTING_NAMES - FIXED_NAMES - KEY_NAMES
    assert [environments[name]["HSGDET_DEVICE"] for name in SERVICES] == ["cpu", "cuda"] * 2


def test_unset_settings_keep_their_defaults(tmp_path, monkeypatch):
    environments = resolve_environments(tmp_path, {"HSGDET_API_KEY": "key"})
    changed = {}
    for name in SETTING_NAMES:
        monkeypatch.delenv(name, raising=False)
    defaults = Settings()
    for service, environment in environments.items():
        with monkeypatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value or "")
            changed[service] = {k for k, v in Settings() if v != getattr(defaults, k)}
    assert changed["worker"] == {"database_url", "redis_url", "device"}
    assert changed["api"] == changed["worker"] | {"api_key"}
    assert changed["api-gpu"] == changed["api"]
