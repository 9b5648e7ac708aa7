"""Installs as a stranger would, outside the checkout and without extras."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ssdnumba import PlatformError
from ssdnumba.packages import cuda_module
from ssdnumba.runtime.driver import check_driver

ROOT = Path(__file__).parents[1]
PACKAGED = ("pyproject.toml", "README.md", "LICENSE", ".gitignore", "src", "adapters")
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

WITHOUT_EXTRAS = """
import importlib.resources, importlib.util, os
import numpy as np
import ssdnumba

assert not any(map(importlib.util.find_spec, ["torch", "jax", "numba", "cuda"]))
assert all((importlib.resources.files(name) / "py.typed").is_file() for name in ["ssdnumba", "ssdnumba_adapters"])
if os.fork() == 0:
    os._exit(int(ssdnumba.cumsum(np.ones(7))[-1]))
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7

class OnTheGpu:
    def __dlpack_device__(self):
        return 2, 0

try:
    ssdnumba.cumsum(OnTheGpu())
except ssdnumba.PlatformError as error:
    print(error)
"""


def call(*command, folder):
    result = subprocess.run(command, cwd=folder, env=CLEAN, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_of_the_project(target):
    target.mkdir()
    for name in PACKAGED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, target / name)
    return target


def as_wheel(project):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", ".", folder=project)
    return str(next(project.glob("ssdnumba-*.whl")))


def as_git_url(project):
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "All"],
    ):
        call("git", *command, folder=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_a_clean_environment_runs_the_main_job(package, tmp_path):
    source, programs = package(copy_of_the_project(tmp_path / "project")), tmp_path / "env" / "bin"
    call(sys.executable, "-m", "venv", "env", folder=tmp_path)
    call(programs / "pip", "install", source, folder=tmp_path)
    assert "passed" in call(programs / "ssdnumba", "run", folder=tmp_path)
    assert "ssdnumba[cu13]" in call(programs / "ssdnumba", "info", folder=tmp_path)
    assert 'pip install "ssdnumba[cu13]"' in call(programs / "python", "-c", WITHOUT_EXTRAS, folder=tmp_path)


def test_importing_loads_no_framework_no_compiler_and_no_driver():
    script = "import sys, ssdnumba; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "ssdnumba" in loaded
    assert not {"torch", "jax", "cupy", "numba", "llvmlite", "cuda.bindings"} & set(loaded)


@pytest.mark.parametrize(
    ("driver", "packages", "advice"),
    [
        (12080, 13000, r"CUDA 12.8.*driver 580 or later, or pip install \"ssdnumba\[cu12\]"),
        (11080, 12090, "525 or later$"),
    ],
)
def test_an_old_driver_gets_advice(driver, packages, advice):
    check_driver(packages - packages % 1000, packages)
    with pytest.raises(PlatformError, match=advice):
        check_driver(driver, packages)


def test_a_failed_import_shows_its_cause(tmp_path, monkeypatch):
    (tmp_path / "mismatched.py").write_text("raise ImportError('needs cuda-bindings 13.5')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(PlatformError, match=r"needs cuda-bindings 13\.5.*pip install"):
        cuda_module("mismatched")
