"""Shows that the tests can fail: each fault is put into a copy of the source, and a test must catch it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import ssdnumba

ROOT, PACKAGE = Path(__file__).parents[1], Path(ssdnumba.__file__).parent
MARKS = {"cpu": (), "portable": pytest.mark.gpu, "hopper": pytest.mark.hopper}


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    caught_by: str  # a pattern for pytest's -k


MASK, GROUP, TAIL = "lengths_around_a_tile and 65", "test_sizes and 24-96-7", "nan_reaches_no_other and 1"
GPU_GROUP = Fault("kernels/sequences.py", "index // heads.strips_per_group", "0", GROUP)
FAULTS = {
    "cpu": {
        "mask": Fault("cpu/chunk.py", "np.tri(sums.shape[-2],", "np.tri(sums.shape[-2], k=1,", MASK),
        "group": Fault("cpu/chunk.py", "self.read(arrays[name])", "self.read(arrays[name])[:, [0, 0]]", GROUP),
        "hand-over": Fault("cpu/forward.py", "chunk.advance(state)", "chunk.advance(state.copy())", MASK),
        "tail": Fault("cpu/sequences.py", "min(at + CHUNK, self.stop)", "at + CHUNK", TAIL),
    },
    "portable": {
        "mask": Fault("kernels/portable/buffers.py", "int(not diagonal)", "0", MASK),
        "group": GPU_GROUP,
        "hand-over": Fault("kernels/portable/sweep.py", "        _decay(state, decays)", "        clear(state)", MASK),
        "tail": Fault("tiles/decay.py", "lane_token() + i < count", "lane_token() + i <= count", MASK),
    },
    "hopper": {
        "mask": Fault("kernels/hopper/scores.py", "select(gap > 0, left", "select(gap >= 0, left", MASK),
        "group": GPU_GROUP,
        "hand-over": Fault("kernels/schedule.py", "share.block - 1 if", "NO_SLOT if", "across_a_cut and 0-2-2"),
        "tail": Fault("tiles/boxes.py", "PACKED_WINDOW - count, token + count", "PACKED_WINDOW - 64, token + 64", TAIL),
    },
}
CASES = [(backend, name) for backend, faults in FAULTS.items() for name in faults]


@pytest.mark.parametrize(("backend", "name"), CASES)
def test_the_fault_still_fits_the_source(backend, name):
    fault = FAULTS[backend][name]
    assert (PACKAGE / fault.file).read_text().count(fault.right) == 1


@pytest.mark.parametrize(("backend", "name"), [pytest.param(*case, marks=MARKS[case[0]]) for case in CASES])
def test_the_fault_is_caught(backend, name, tmp_path):
    fault = FAULTS[backend][name]
    broken = shutil.copytree(PACKAGE, tmp_path / "ssdnumba", ignore=shutil.ignore_patterns("__pycache__")) / fault.file
    broken.write_text(broken.read_text().replace(fault.right, fault.wrong))
    device = "-m", "not gpu" if backend == "cpu" else "hopper" if backend == "hopper" else "gpu and not hopper"
    command = sys.executable, "-m", "pytest", "tests/test_forward_hard_cases.py", "-x", *device, "-k", fault.caught_by
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "SSDNUMBA_CACHE_DIR": str(tmp_path / "cache")}
    printed = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True).stdout
    assert "1 failed" in printed, printed
    assert "AssertionError" in printed, printed  # a wrong result, and not a copy that fails to run
