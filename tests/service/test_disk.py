import io
import os

import pytest

from hsgdet.model import atomic_files
from hsgdet.service.disk import open_atomically


@pytest.fixture
def target(tmp_path):
    (path := tmp_path / "result.csv").write_bytes(b"old")
    return path


@pytest.fixture
def hold_open(monkeypatch):
    """Emulate Windows, where `os.replace` fails while any process has the target open."""
    replace = os.replace
    monkeypatch.setattr(atomic_files, "_RETRY_DELAYS_SECONDS", [0] * 5)

    def hold_for_attempts(path, attempt_count):
        attempts = iter(range(attempt_count))

        def replace_unless_open(source, destination):
            if destination == path and next(attempts, None) is not None:
                raise PermissionError(13, "Access is denied")
            replace(source, destination)

        monkeypatch.setattr(os, "replace", replace_unless_open)

    return hold_for_attempts


def read_directory(path):
    return {child.name: child.read_bytes() for child in path.iterdir()}


def test_replacement_waits_for_a_reader_to_close_the_target(target, hold_open):
    hold_open(target, 3)
    with open_atomically(target) as file:
        file.write(b"new")
    assert read_directory(target.parent) == {"result.csv": b"new"}


def test_content_is_kept_if_the_target_stays_open(target, hold_open, tmp_path_factory):
    hold_open(target, 100)
    with (
        pytest.raises(PermissionError, match=r"result\.csv.*open.*result\.new\.csv"),
        open_atomically(target, tmp_path_factory.mktemp("scratch")) as file,
    ):
        file.write(b"new")
    assert read_directory(target.parent) == {"result.csv": b"old", "result.new.csv": b"new"}


def test_failed_write_leaves_only_the_old_file(target):
    with pytest.raises(io.UnsupportedOperation), open_atomically(target) as file:
        file.write(b"new")
        file.read()
    assert read_directory(target.parent) == {"result.csv": b"old"}
