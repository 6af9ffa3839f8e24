"""The installed package, as a process outside the checkout imports it, and its version pins."""

import itertools
import subprocess
import sys
import tomllib
from importlib.resources import files
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

REPOSITORY = Path(__file__).parents[1]
PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]


def run_python(program, directory):
    return subprocess.check_output([sys.executable, "-c", program], cwd=directory, text=True)


def test_modules_in_the_working_directory_do_not_shadow_subpackages(tmp_path):
    for name in ("graph_store", "migrations", "model", "service"):
        (tmp_path / f"{name}.py").write_text("raise ImportError(__name__)")
    program = "from hsgdet.service.cli.app import app; app(['vocabulary', 'mode', 'frozen'])"
    assert run_python(program, tmp_path).strip() == "frozen"


def test_importing_hsgdet_loads_no_heavy_dependency(tmp_path):
    modules = run_python("import sys, hsgdet; print(*sys.modules)", tmp_path).split()
    assert not {"cv2", "fastapi", "numpy", "onnxruntime", "sqlalchemy", "torch"} & set(modules)


def test_package_has_typing_marker():
    assert (files("hsgdet") / "py.typed").is_file()


def read_pins(name):
    """The versions in `requirements/<name>.txt` that apply to this platform, by package."""
    lines = (REPOSITORY / "requirements" / f"{name}.txt").read_text().splitlines()
    return {
        pin.name: Version(str(pin.specifier).removeprefix("=="))
        for pin in parse_applicable_requirements(lines)
    }


def parse_applicable_requirements(lines):
    return [r for r in map(Requirement, lines) if r.marker is None or r.marker.evaluate()]


def test_pins_satisfy_pyproject():
    """If this fails, run `make lock`."""
    runtime, dev = read_pins("runtime"), read_pins("dev")
    assert runtime.items() <= dev.items()
    extras = itertools.chain(*PROJECT["optional-dependencies"].values())
    for pins, lines in ((runtime, PROJECT["dependencies"]), (dev, extras)):
        for requirement in parse_applicable_requirements(lines):
            if requirement.name != PROJECT["name"]:
                assert pins[requirement.name] in requirement.specifier, requirement


def test_lowest_pins_equal_the_declared_lower_bounds():
    pins = read_pins("lowest")
    for requirement in parse_applicable_requirements(PROJECT["dependencies"]):
        [bound] = (clause.version for clause in requirement.specifier if clause.operator == ">=")
        assert pins[requirement.name] == Version(bound), requirement
