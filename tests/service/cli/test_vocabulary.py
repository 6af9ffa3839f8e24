import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from hsgdet.graph_store.errors import StoreError
from hsgdet.service.cli.app import app
from tests.support.doubles import BlockRuntime, encode_image, make_tile


def run_vocabulary_command(*arguments):
    result = CliRunner().invoke(app, ["vocabulary", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_every_command_works_on_a_running_service(service, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "hsgdet.service.sightings.embedder.open_runtime", lambda *_: BlockRuntime(files)
    )
    service.learn_classes(lighthouse=range(6), silo=range(10, 16))
    Path("pond.png").write_bytes(encode_image(make_tile(20, "pond")))
    first, second, *_ = (
        line.split()[0]
        for line in run_vocabulary_command("members", "silo", "--crops", "crops").splitlines()
    )
    assert len(list(Path("crops").glob("*.jpg"))) == 6

    run_vocabulary_command("teach", "pond", "pond.png", "--box", "100,40,140,60")
    run_vocabulary_command("rename", "lighthouse", "beacon")
    run_vocabulary_command("split", "silo", "bin", first)
    run_vocabulary_command("eject", service.get_class_id("silo"), second)
    run_vocabulary_command("move", "silo", "beacon")
    run_vocabulary_command("confirm", "silo")
    assert service.get_added_classes() == {"beacon": 6, "silo": 4, "bin": 1, "pond": 1}
    assert json.loads(run_vocabulary_command("show", "silo"))["path"][-2:] == ["beacon", "silo"]
    assert run_vocabulary_command("list", "--origin", "discovered").endswith(
        "\tbeacon\n" + f"{service.get_class_id('silo')}\tdiscovered\tconfirmed\t4\t  silo\n"
    )

    run_vocabulary_command("export", "all.json")
    assert run_vocabulary_command("merge", "bin", "silo") == "version 9: Merged 'bin' into 'silo'\n"
    run_vocabulary_command("undo", 9)
    assert run_vocabulary_command("diff", 8, 10) == "" != run_vocabulary_command("diff", 8, 9)
    run_vocabulary_command("reject", "bin")
    assert "pond.png" in run_vocabulary_command("sources")
    run_vocabulary_command("purge", "pond.png")
    assert service.get_added_classes() == {"beacon": 6, "silo": 4, "pond": 0}
    run_vocabulary_command("rollback", 1)
    assert service.get_added_classes() == {}
    run_vocabulary_command("import", "all.json")
    assert service.get_added_classes() == {"beacon": 6, "silo": 4, "bin": 1, "pond": 1}
    assert "Rolled back to version 1" in run_vocabulary_command("history", "--limit", 2)
    assert (
        run_vocabulary_command("mode", "frozen").strip()
        == service.get("/stats")["mode"]
        == "frozen"
    )


def test_new_files_with_crops_are_private_and_existing_modes_are_kept(service, tmp_path):
    service.learn_classes(silo=range(5))
    existing, new, crops = tmp_path / "existing.json", tmp_path / "new.json", tmp_path / "crops"
    existing.write_text(" " * 10**6 + "previous content")
    existing.chmod(0o664)
    for path in (existing, new):
        run_vocabulary_command("export", path)
    run_vocabulary_command("members", "silo", "--crops", crops)
    modes = [path.stat().st_mode & 0o777 for path in (existing, new, crops, *crops.iterdir())]
    assert modes == [0o664, 0o600, 0o700, *[0o600] * 5]
    assert existing.read_bytes() == new.read_bytes()


def test_add_reports_trained_class_without_new_version(service):
    assert run_vocabulary_command("add", "Storage-Tank").startswith(
        "version 1: 'storage tank' is a trained"
    )
    assert service.get("/vocabulary")["version"] == 1


def test_missing_data_directory_is_not_created(tmp_path):
    with pytest.raises(StoreError, match="no store"):
        run_vocabulary_command("--data-dir", tmp_path / "typo", "list")
    assert not (tmp_path / "typo").exists()
