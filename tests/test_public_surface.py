"""Compare the public names with snapshots. `pytest --update-snapshots` rewrites the snapshots."""

import json
from pathlib import Path

import pytest
import typer
from prometheus_client.parser import text_string_to_metric_families

from hsgdet.model.artifact import ModelFiles
from hsgdet.service.cli.app import app
from hsgdet.service.settings import Settings
from tests.support.doubles import encode_image, make_tile, open_block_service

SNAPSHOT_DIRECTORY = Path(__file__).parent / "fixtures" / "public_surface"
PROSE_KEYS = {"description", "summary", "title"}
CLIP_MODEL_FINGERPRINT = "aaa4d32e221b419d60fbf699113cd949ade1a226cf14f6d6bc519855edeb29bf"


@pytest.fixture
def assert_matches_snapshot(request):
    def compare_snapshot(name, value):
        path = SNAPSHOT_DIRECTORY / f"{name}.json"
        actual = json.dumps(value, indent=1, sort_keys=True, default=str) + "\n"
        if request.config.getoption("--update-snapshots"):
            path.write_text(actual, "utf-8")
        assert json.loads(actual) == json.loads(path.read_bytes()), (
            f"{path.name} differs; if the change is intended, run pytest with --update-snapshots"
        )

    return compare_snapshot


@pytest.fixture(scope="module")
def client(files, tmp_path_factory):
    with open_block_service(files, data_dir=tmp_path_factory.mktemp("data")) as (client, _):
        yield client


def remove_prose(schema):
    """Drop the string values of `PROSE_KEYS`. A property of the same name is a dict, and stays."""
    if isinstance(schema, list):
        return [remove_prose(item) for item in schema]
    if isinstance(schema, dict):
        return {
            key: remove_prose(value)
            for key, value in schema.items()
            if not (key in PROSE_KEYS and isinstance(value, str))
        }
    return schema


def describe_parameter(parameter):
    return {
        "names": [*parameter.opts, *parameter.secondary_opts],
        "required": parameter.required,
        "multiple": parameter.multiple or parameter.nargs == -1,
        "default": parameter.default.name
        if isinstance(parameter.default, Path)
        else parameter.default,
    }


def describe_commands(command, path):
    """Map the path of `command`, and of each subcommand, to its parameters."""
    commands = {path: [describe_parameter(parameter) for parameter in command.params]}
    for name, subcommand in getattr(command, "commands", {}).items():
        commands |= describe_commands(subcommand, f"{path} {name}")
    return commands


def test_openapi_schema_matches_snapshot(client, assert_matches_snapshot):
    schema = client.get("/openapi.json").raise_for_status().json()
    del schema["info"]["version"]
    assert_matches_snapshot("openapi", remove_prose(schema))


def test_commands_and_flags_match_snapshot(assert_matches_snapshot):
    assert_matches_snapshot("commands", describe_commands(typer.main.get_command(app), "hsgdet"))


def test_settings_match_snapshot(assert_matches_snapshot):
    prefix = Settings.model_config["env_prefix"]
    properties = remove_prose(Settings.model_json_schema())["properties"]
    assert_matches_snapshot("settings", {prefix + k.upper(): v for k, v in properties.items()})


def test_metric_names_match_snapshot(client, assert_matches_snapshot):
    client.post("/detect", content=encode_image(make_tile(0))).raise_for_status()
    metrics = {
        family.name: {
            "type": family.type,
            "labels": sorted(
                {
                    name if name in ("le", "route") else f"{name}={value}"
                    for sample in family.samples
                    for name, value in sample.labels.items()
                }
            ),
        }
        for family in text_string_to_metric_families(client.get("/metrics").text)
        if family.name.startswith("hsgdet_")
    }
    assert_matches_snapshot("metrics", metrics)


def test_clip_model_fingerprint_is_unchanged():
    """A changed fingerprint makes every store of this model re-embed its sightings."""
    assert ModelFiles.find("clip").fingerprint == CLIP_MODEL_FINGERPRINT
