import functools
import os
import re

import numpy as np
import pytest

from ssdnumba import reference
from ssdnumba.cli import main, run
from ssdnumba.plan.catalogue import OPERATIONS
from tests.harness import every_backend


@every_backend
@pytest.mark.parametrize(
    "flags", [[], ["--layout", "chunked", "--z"], ["--seqlen=77", "--dtype=float16", "--headdim=24"]]
)
def test_run_verifies_and_times(backend, flags, capsys):
    assert main(["run", f"--backend={backend}", "--iterations=2", *flags]) == 0
    printed = capsys.readouterr().out
    assert f"backend {backend}" in printed
    assert "passed" in printed
    assert "GB/s" in printed
    assert ("B shared" in printed) == (backend != "cpu")


@every_backend
@pytest.mark.parametrize("operation", run.LAYER_OPERATIONS)
def test_run_has_the_rest_of_the_layer(backend, operation, capsys, monkeypatch):
    flags, right = (
        ["run", f"--backend={backend}", f"--operation={operation}", "--seqlen=77", "--z"],
        getattr(reference, operation),
    )
    assert main(flags) == 0
    assert "passed" in capsys.readouterr().out
    monkeypatch.setattr(
        reference, operation, lambda **given: right(**{n: a[::-1] if "weight" in n else a for n, a in given.items()})
    )
    assert main(flags) == 1


def test_run_takes_the_flags_of_cutlass(capsys):
    assert main(["run", "--G=3", "--B=1", "--E=3", "--H=2", "--without_verify", "--verbose", "--backend=cpu"]) == 0
    printed = capsys.readouterr().out
    assert "x: (1, 1024, 6, 64) bfloat16" in printed
    assert "B: (1, 1024, 3, 128) bfloat16" in printed
    assert "passed" not in printed


@pytest.mark.parametrize("wrong", [1.02, np.nan])
def test_run_fails_on_a_mismatch(wrong, monkeypatch, capsys):
    right = run.ssd

    @functools.wraps(right)
    def broken(**arguments):
        y, state = right(**arguments)
        y[:, :, -1] *= wrong
        return y, state

    monkeypatch.setattr(run, "ssd", broken)
    monkeypatch.setitem(OPERATIONS, broken, OPERATIONS[right])
    assert main(["run", "--backend=cpu", "--seqlen=64"]) == 1
    assert "MISMATCH" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"), [(["--G=3"], "3 groups"), (["--layout=chunked", "--seqlen=100"], "multiple of 128")]
)
def test_bad_sizes_get_a_message(flags, message, capsys):
    assert main(["run", "--backend=cpu", *flags]) == 2
    assert message in capsys.readouterr().err


def test_info_shows_the_tools_the_frameworks_and_the_cache(capsys, monkeypatch, tmp_path):
    for name, code in {"vllm": "print('noise'); __version__ = '0.1.2'", "jax": "import os; os._exit(7)"}.items():
        (tmp_path / f"{name}.py").write_text(code)
        (metadata := tmp_path / f"{name}-0.1.2.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 0.1.2")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SSDNUMBA_CACHE_DIR", "/nowhere")
    monkeypatch.setenv("COLUMNS", "300")
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert np.__version__ in printed
    assert "/nowhere: 0 kernels" in printed
    assert re.search(r"^torch .*; the adapter works", printed, re.MULTILINE)
    assert re.search(r"^transformers .*; enable\(\) works *$", printed, re.MULTILINE)
    assert "0.1.2; the plug-in would change nothing: it needs vLLM 0.33" in printed
    assert "0.1.2; importing it ends the process with status 7" in printed
    assert "noise" not in printed
