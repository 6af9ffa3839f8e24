import errno
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from hsgdet.model.network import hsgdet
from hsgdet.model.runtime import export_cache
from hsgdet.model.runtime.factory import open_runtime
from hsgdet.service.settings import Settings
from tests.support.doubles import make_image


def test_export_cache_key_covers_every_network_source_file():
    """If the glob missed a file, a stale ONNX export would be reused after that file changed."""
    expected = set(Path(hsgdet.__file__).parent.rglob("*.py"))
    assert set(export_cache._NETWORK_SOURCE_DIRECTORY.glob("*.py")) == expected


def compute_embeddings(files, cache):
    return open_runtime(files, "onnx", "cpu", cache, 1).run(make_image()[None])[0].embeddings


@pytest.fixture(scope="module")
def expected_embeddings(files):
    return compute_embeddings(files, Settings().cache_dir)


@pytest.fixture
def exporter(files, expected_embeddings, monkeypatch):
    """Replace the export subprocess with a copy of the session's export."""
    with export_cache.open_onnx_export(files, Settings().cache_dir) as original:
        mock = Mock(side_effect=lambda _files, path, variant: shutil.copyfile(original, path))
        monkeypatch.setattr(export_cache, "_export_model", mock)
        yield mock


@pytest.fixture
def cached_entry(files, exporter, tmp_path):
    with export_cache.open_onnx_export(files, tmp_path / "missing" / "cache"):
        [entry] = tmp_path.rglob("*.onnx")
    exporter.reset_mock()
    return entry


@pytest.fixture
def deny_writes(monkeypatch):
    """Emulate a read-only mount, since mode bits do not restrict root."""

    def deny_writes_in(directory):
        def patch_function(owner, name, path_index):
            original = getattr(owner, name)

            def call_unless_denied(*arguments, **options):
                if Path(arguments[path_index]).is_relative_to(directory):
                    raise OSError(errno.EROFS, "Read-only file system")
                return original(*arguments, **options)

            monkeypatch.setattr(owner, name, call_unless_denied)

        for name in ("mkdir", "touch", "unlink"):
            patch_function(Path, name, 0)
        patch_function(shutil, "copyfile", 1)

    return deny_writes_in


def zero_middle_bytes(content):
    middle = len(content) // 2
    return content[:middle] + bytes(4096) + content[middle + 4096 :]


@pytest.mark.parametrize(
    "corrupt",
    [lambda content: b"", lambda content: content[:-1000], zero_middle_bytes],
    ids=["empty", "truncated", "zeroed weights"],
)
def test_corrupt_entry_is_replaced(files, exporter, cached_entry, expected_embeddings, corrupt):
    content = cached_entry.read_bytes()
    cached_entry.write_bytes(corrupt(content))
    embeddings = compute_embeddings(files, cached_entry.parent)
    np.testing.assert_array_equal(embeddings, expected_embeddings)
    assert exporter.call_count == 1 and cached_entry.read_bytes() == content


def test_cache_that_cannot_be_created_is_bypassed(files, exporter, expected_embeddings, tmp_path):
    (tmp_path / "file").touch()
    embeddings = compute_embeddings(files, tmp_path / "file" / "cache")
    np.testing.assert_array_equal(embeddings, expected_embeddings)
    assert not exporter.call_args.args[1].exists()


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_read_only_cache_is_used_if_valid(
    files, exporter, cached_entry, expected_embeddings, deny_writes, is_corrupt
):
    if is_corrupt:
        cached_entry.write_bytes(b"")
    deny_writes(cached_entry.parent)
    embeddings = compute_embeddings(files, cached_entry.parent)
    np.testing.assert_array_equal(embeddings, expected_embeddings)
    assert exporter.called == is_corrupt
