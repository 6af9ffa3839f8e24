"""The `label` and `status` filters of `/detect`, jobs and `hsgdet detect`."""

import json

import pytest
from typer.testing import CliRunner

from hsgdet.graph_store.vocabulary.snapshot import Vocabulary, VocabularyClass
from hsgdet.service.cli.app import app
from hsgdet.service.detection.filtering import build_detection_filter
from hsgdet.service.options import FilterOptions
from hsgdet.service.schemas import Detection
from tests.support.doubles import GREEN, BlockRuntime, encode_image, make_tile, open_block_service
from tests.support.processes import wait_until

PIXELS = make_tile(0)
PIXELS[120:140, 20:60] = GREEN
IMAGE = encode_image(PIXELS)
CASES = [
    ({}, ["airplane", "ship", "unknown"]),
    ({"label": ["Ship"]}, ["ship"]),
    ({"label": ["craft"]}, ["airplane", "ship"]),
    ({"label": ["ship", "unknown"]}, ["ship", "unknown"]),
    ({"label": ["harbor"]}, []),
    ({"status": ["unknown", "discovered"]}, ["unknown"]),
    ({"label": ["ship", "unknown"], "status": ["known"]}, ["ship"]),
]


@pytest.fixture(scope="module")
def client(files, tmp_path_factory):
    with open_block_service(files, data_dir=tmp_path_factory.mktemp("data")) as (client, _):
        yield client


@pytest.fixture(scope="module")
def job_url(client):
    return run_job(client)


def run_job(client, **options):
    url = client.post("/jobs", content=IMAGE, params=options).headers["location"]
    wait_until(lambda: client.get(url).json()["status"] == "done", 60, "the job")
    return url


def list_labels(result):
    return sorted(detection["label"] for detection in result["detections"])


@pytest.mark.parametrize(("filters", "expected"), CASES)
def test_filters_select_from_detect_and_job_results(client, job_url, filters, expected):
    [result] = client.post("/detect", content=IMAGE, params=filters).json()["results"]
    [download] = client.get(f"{job_url}/download", params=filters).json()["results"]
    page = client.get(f"{job_url}/detections", params=filters).json()
    assert list_labels(result) == list_labels(download) == list_labels(page) == expected
    assert page["total"] == len(expected)


def test_offset_counts_filtered_detections(client, job_url):
    pages = [
        client.get(f"{job_url}/detections?status=known&limit=1&offset={offset}").json()
        for offset in (0, 1)
    ]
    assert [page["next_offset"] for page in pages] == [1, None]
    assert sorted(map(list_labels, pages)) == [["airplane"], ["ship"]]


def test_a_job_submitted_with_a_filter_stores_only_its_selection(client):
    assert client.get(run_job(client, label="ship")).json()["counts"] == {"ship": 1}


@pytest.mark.parametrize(("query", "message"), [("label=shp", "'shp'"), ("status=new", "'known'")])
def test_an_invalid_filter_is_422(client, job_url, query, message):
    responses = [client.post(f"{route}?{query}", content=IMAGE) for route in ("/detect", "/jobs")]
    responses += [client.get(f"{job_url}/{route}?{query}") for route in ("detections", "download")]
    assert [response.status_code for response in responses] == [422] * 4
    assert all(message in response.json()["detail"] for response in responses)


def test_filtered_out_unknowns_are_still_learned(files, tmp_path):
    with open_block_service(files, data_dir=tmp_path) as (client, pipeline):
        client.post("/detect?label=ship", content=IMAGE).raise_for_status()
        assert pipeline.buffer.count_pending() == 1


@pytest.mark.parametrize(
    ("label", "expected"),
    [("ship", [None, "tanker", "oil tanker"]), ("tanker", ["tanker", "oil tanker"])],
)
def test_a_label_selects_subclasses_and_their_descendants(label, expected):
    names = ["object", "ship", "tanker", "oil tanker"]
    nodes = [VocabularyClass(i + 1, name, i or None, "user") for i, name in enumerate(names)]
    is_selected = build_detection_filter(
        FilterOptions(label=[label]), Vocabulary().with_changes(nodes)
    )
    ships = [
        Detection.model_construct(status="known", path=names[:2], subclass=subclass)
        for subclass in (None, *names[2:])
    ]
    assert [ship.subclass for ship in filter(is_selected, ships)] == expected


def test_the_command_filters_and_rejects_invalid_values(files, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "hsgdet.service.inference.loading.open_runtime", lambda *_: BlockRuntime(files)
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tile.png").write_bytes(IMAGE)

    def run_command(*options):
        return CliRunner().invoke(app, ["detect", "tile.png", "-o", "out.json", *options])

    assert run_command("--label=ship", "--label=unknown", "--status=known").exit_code == 0
    assert list_labels(json.loads((tmp_path / "out.json").read_text())["results"][0]) == ["ship"]
    for option in ("--label=shp", "--status=shp"):
        result = run_command(option)
        assert result.exit_code == 2 and "'shp'" in result.output
