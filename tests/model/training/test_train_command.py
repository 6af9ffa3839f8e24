"""`hsgdet train` without the `train` extra."""

import ast
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hsgdet
from hsgdet.model.artifact import ModelFiles
from hsgdet.model.lexicon.lexicon import Lexicon
from tests.support.doubles import encode_image, make_image

MAIN_WITHOUT_TRANSFORMERS = (
    "import sys; sys.modules['transformers'] = None;from hsgdet.service.cli.app import main; main()"
)


@pytest.fixture
def run_training(tmp_path, monkeypatch):
    """Train for one step in a process where importing `transformers` fails."""
    monkeypatch.setenv("HSGDET_CACHE_DIR", str(tmp_path / "cache"))
    (dataset := tmp_path / "dataset").mkdir()
    (dataset / "a.png").write_bytes(encode_image(make_image()))
    document = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "ship"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [100, 40, 40, 20]}],
    }
    (dataset / "train.json").write_text(json.dumps(document))

    def run_command(*options):
        command = [sys.executable, "-P", "-c", MAIN_WITHOUT_TRANSFORMERS, "train", dataset]
        command += ["-o", tmp_path / "output", "--device=cpu", "--steps=1", "--batch-size=1"]
        return subprocess.run([*command, "--min-boxes=1", *options], capture_output=True, text=True)

    return run_command


def test_default_teachers_name_the_extra_before_any_teacher_runs(run_training, tmp_path):
    result = run_training()
    assert result.returncode == 1
    assert 'pip install ".[train]"' in result.stderr and "Traceback" not in result.stderr
    assert not (tmp_path / "cache" / "teachers").exists()


def test_mser_teacher_trains_and_writes_the_shipped_lexicon(run_training, tmp_path, files):
    result = run_training("--teacher=mser")
    assert result.returncode == 0, result.stderr
    assert Lexicon.load(tmp_path / "output" / "lexicon").words == files.lexicon.words


def test_base_teacher_trains_and_inherits_the_lexicon(run_training, tmp_path, files):
    base_directory, shipped = shutil.copytree(files.directory, tmp_path / "base"), files.lexicon
    words, embeddings = shipped.words[:-1], shipped.text_embeddings[:-1]
    lexicon = Lexicon(words, embeddings, shipped.attributes, shipped.attribute_embeddings)
    lexicon.save(base_directory / "lexicon")
    result = run_training("--teacher=base", "--teacher=blob", f"--from={base_directory}")
    assert result.returncode == 0, result.stderr
    assert ModelFiles.find(tmp_path / "output").lexicon.words == words


def test_only_one_module_imports_transformers():
    def list_imports(path):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module or ""

    root = Path(hsgdet.__file__).parent
    importers = {
        path.relative_to(root).as_posix()
        for path in [*root.glob("*.py"), *root.glob("*/**/*.py")]
        if any(name.partition(".")[0] == "transformers" for name in list_imports(path))
    }
    assert importers == {"model/teachers/dependencies.py"}
