"""Shows that the tests can fail: each fault is put into a copy of the source, and a test must catch it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ssdnumba
from ssdnumba.plan.catalogue import OPERATIONS
from tests.planted_faults import FAULTS

ROOT, PACKAGE = Path(__file__).parents[1], Path(ssdnumba.__file__).parent
MARKS = {"cpu": (), "portable": pytest.mark.gpu, "hopper": pytest.mark.hopper}
UNDER_ANOTHER_NAME = {"ssd": "mask", "ssd_backward": "dx", "ssd_step": "step"}

CASES = [(backend, name) for backend, faults in FAULTS.items() for name in faults]


def test_every_operation_has_a_fault():
    assert {UNDER_ANOTHER_NAME.get(each.__name__, each.__name__) for each in OPERATIONS} <= FAULTS["cpu"].keys()


@pytest.mark.parametrize(("backend", "name"), CASES)
def test_the_fault_still_fits_the_source(backend, name):
    fault = FAULTS[backend][name]
    assert (PACKAGE / fault.file).read_text().count(fault.right) == 1


@pytest.mark.mutation
@pytest.mark.parametrize(("backend", "name"), [pytest.param(*case, marks=MARKS[case[0]]) for case in CASES])
def test_the_fault_is_caught(backend, name, tmp_path):
    fault = FAULTS[backend][name]
    broken = shutil.copytree(PACKAGE, tmp_path / "ssdnumba", ignore=shutil.ignore_patterns("__pycache__")) / fault.file
    broken.write_text(broken.read_text().replace(fault.right, fault.wrong))
    device = "-m", "not gpu" if backend == "cpu" else "hopper" if backend == "hopper" else "gpu and not hopper"
    command = (
        sys.executable,
        "-m",
        "pytest",
        f"tests/{fault.tests}",
        "--hypothesis-profile=first-failure",
        "-x",
        "--tb=auto",  # whatever PYTEST_ADDOPTS says, since a short traceback omits the error's name
        *device,
        "-k",
        fault.caught_by,
    )
    path = os.pathsep.join([str(tmp_path), str(ROOT / "adapters")])
    environment = os.environ | {"PYTHONPATH": path, "SSDNUMBA_CACHE_DIR": str(tmp_path / "cache")}
    printed = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True).stdout
    assert "1 failed" in printed, printed
    assert "AssertionError" in printed, printed  # a wrong result, and not a copy that fails to run
