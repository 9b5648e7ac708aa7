import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.stress.families import FAMILIES


@pytest.mark.hopper
@pytest.mark.parametrize("family", [family.__name__ for family in FAMILIES])
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_reports_nothing(tool, family):
    assert shutil.which("compute-sanitizer"), "compute-sanitizer, from the CUDA toolkit, must be on the PATH"
    script = f"from tests.stress import families; families.{family}()"
    command = "compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", sys.executable, "-c", script
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "0 errors" in result.stdout
