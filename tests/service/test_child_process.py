import os
from contextlib import closing

import numpy as np
import pytest

from hsgdet.model.errors import ModelError
from hsgdet.service.child_process import ChildProcess

TARGET_MODULE = """
import os, subprocess
from hsgdet.model.errors import ModelError

class Target:
    exit, get_pid = staticmethod(os._exit), staticmethod(os.getpid)

    def echo(self, value):
        print("a library's output")
        return value

    def fail(self, is_own_error):
        raise ModelError("no weights") if is_own_error else subprocess.SubprocessError("other")

    def is_stdin_null(self):
        return os.path.samestat(os.fstat(0), os.stat(os.devnull))
"""


@pytest.fixture
def child(tmp_path, monkeypatch):
    (tmp_path / "target.py").write_text(TARGET_MODULE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with closing(ChildProcess("test", "target:Target")) as child:
        yield child


def test_values_and_exceptions_cross_the_process_boundary(child):
    rotated, plain = np.rot90(np.arange(6.0).reshape(2, 3)), [b"\0\xff", b"", "é", None, 2**62]
    result = child.call("echo", {"plain": plain, "arrays": [rotated, np.zeros((0, 3))]})
    assert result["plain"] == plain
    np.testing.assert_array_equal(result["arrays"][0], rotated)
    assert result["arrays"][1].shape == (0, 3)
    pid = child.call("get_pid")
    with pytest.raises(ModelError, match="no weights"):
        child.call("fail", True)
    with pytest.raises(RuntimeError, match="SubprocessError: other"):
        child.call("fail", False)
    assert child.call("get_pid") == pid != os.getpid()


def test_crash_is_reported_and_next_call_restarts_child_with_null_stdin(child):
    with pytest.raises(ChildProcessError, match="test process exited with status 3"):
        child.call("exit", 3)
    # On Windows, a pending read of stdin blocks the loading of native libraries.
    assert child.call("is_stdin_null")
