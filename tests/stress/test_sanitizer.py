import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from ssdnumba.runtime import call, loader
from tests.stress.families import FAMILIES
from tests.stress.wild import WILD
from tests.test_machine_code import EVERY_VARIANT

pytestmark = pytest.mark.hopper


def assert_reports_nothing(tool, calls):
    assert shutil.which("compute-sanitizer"), "compute-sanitizer, from the CUDA toolkit, must be on the PATH"
    script = f"import {calls.__module__} as module; module.{calls.__name__}()"
    command = "compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", sys.executable, "-c", script
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "0 errors" in result.stdout


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_reports_nothing(tool, family):
    assert_reports_nothing(tool, family)


@pytest.mark.parametrize("calls", WILD)
def test_no_wild_value_leads_out_of_bounds(calls):
    assert_reports_nothing("memcheck", calls)


def test_the_families_launch_every_kernel():
    call.forget_plans()
    with mock.patch.dict(loader.loaded, clear=True):
        for family in FAMILIES:
            family()
        launched = {kernel.entry for kernel, _ in loader.loaded}
    assert launched >= {kernel.entry for kernel in EVERY_VARIANT}
