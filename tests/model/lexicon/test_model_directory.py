"""A model directory's own lexicon, and the command that writes it."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from hsgdet.model.artifact import ModelFiles
from hsgdet.model.data.images import DataError
from hsgdet.model.errors import ModelError
from hsgdet.model.lexicon.lexicon import SHIPPED_LEXICON_DIRECTORY, Lexicon
from hsgdet.service.cli.app import app

WORD_LIST = "[things]\nship: a hull\nferry < ship +: a ship with cars\n[ground]\nsea: water\n"


@pytest.fixture
def model_directory(files, tmp_path):
    return shutil.copytree(files.directory, tmp_path / "model")


@pytest.fixture
def run_lexicon(tmp_path, monkeypatch):
    """Run `hsgdet lexicon` with a one-noun WordNet and random text embeddings."""
    rng = np.random.default_rng(0)
    clip = SimpleNamespace(embed_texts=lambda texts: rng.normal(size=(len(texts), 512)))
    monkeypatch.setattr("hsgdet.model.lexicon.build.ClipModel", lambda: clip)
    (tmp_path / "data.noun").write_text("001 06 n 01 ship 0 000 | a vessel\n")
    (tmp_path / "index.noun").write_text("ship n 1 0 1 0 001\n")

    def run_command(*arguments, words=WORD_LIST, attributes="a {} roof: red, flat"):
        (tmp_path / "words.txt").write_text(words)
        (tmp_path / "attributes.txt").write_text(attributes)
        options = [f"--{name}={tmp_path / name}.txt" for name in ("words", "attributes")]
        return CliRunner().invoke(app, ["lexicon", f"--wordnet={tmp_path}", *options, *arguments])

    return run_command


def test_fingerprint_is_equal_with_and_without_a_copy_of_the_lexicon(files, model_directory):
    assert not (model_directory / "lexicon").exists()
    assert ModelFiles.find(model_directory).fingerprint == files.fingerprint
    files.lexicon.save(model_directory / "lexicon")
    assert ModelFiles.find(model_directory).fingerprint == files.fingerprint


def test_model_option_replaces_the_lexicon_of_that_model_only(files, model_directory, run_lexicon):
    assert run_lexicon(f"--model={model_directory}").exit_code == 0
    updated = ModelFiles.find(model_directory)
    assert list(updated.lexicon.word_indices) == ["ship", "ferry", "sea"]
    assert updated.lexicon.get_path("ferry") == ("object", "ship", "ferry")
    assert updated.lexicon.attributes == ["a red roof", "a flat roof"]
    assert updated.fingerprint != files.fingerprint == ModelFiles.find("default").fingerprint


def test_out_option_writes_a_loadable_lexicon(run_lexicon, tmp_path):
    assert run_lexicon(f"--out={tmp_path / 'new'}").exit_code == 0
    assert Lexicon.load(tmp_path / "new").text_embeddings.shape == (3, 512)


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["--model=default"],
        ["--model=default", "--out=lexicon"],
        [f"--out={SHIPPED_LEXICON_DIRECTORY}"],
        [f"--out={SHIPPED_LEXICON_DIRECTORY.resolve()}"],
    ],
    ids=["no output", "shipped model", "two outputs", "package", "resolved package"],
)
def test_command_requires_one_output_outside_the_package(run_lexicon, monkeypatch, arguments):
    saved_directories = []
    monkeypatch.setattr(Lexicon, "save", lambda _, directory: saved_directories.append(directory))
    assert (run_lexicon(*arguments).exit_code, saved_directories) == (2, [])


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"words": "ship"}, "[things]"),
        ({"words": WORD_LIST.replace("ship:", "zorp:")}, "no noun 'zorp'"),
        ({"words": WORD_LIST.replace("ferry", "ship")}, "'ship' twice"),
        ({"attributes": "a red roof"}, "not 'a red roof'"),
    ],
)
def test_invalid_list_raises_data_error(run_lexicon, tmp_path, lists, message):
    error = run_lexicon(f"--out={tmp_path / 'new'}", **lists).exception
    assert isinstance(error, DataError) and message in str(error)
    assert not (tmp_path / "new").exists()


def test_invalid_lexicon_raises_instead_of_falling_back(files, model_directory):
    directory = model_directory / "lexicon"
    replace(files.lexicon, words=files.lexicon.words[1:]).save(directory)
    with pytest.raises(ModelError, match="do not match"):
        _ = ModelFiles.find(model_directory).lexicon
    (directory / "words.json").unlink()
    with pytest.raises(ModelError, match="cannot read the lexicon"):
        _ = ModelFiles.find(model_directory).lexicon
