import os
import re
import stat
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from ssdnumba import introspection, precompile
from ssdnumba.cli import main
from ssdnumba.dsl import compiler
from ssdnumba.dtypes import BFLOAT16, FLOAT32
from ssdnumba.errors import SSDError
from ssdnumba.ops.cumsum.kernels.config import Cumsum
from ssdnumba.ops.scan.kernels.config import Combine
from ssdnumba.plan.catalogue import Model, kernels_for
from ssdnumba.runtime import cache, call, loader
from ssdnumba.runtime.driver import Gpu
from ssdnumba_adapters import torch as adapter
from tests.torch_inputs import leaves_of, torch_inputs

pytestmark = pytest.mark.compiler
SM_90 = (9, 0)
ELF = b"\x7fELF"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SSDNUMBA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds():
    with mock.patch.object(compiler, "build_apart", wraps=compiler.build_apart) as spy:
        yield spy


def test_a_kernel_is_built_once_for_each_variant_target_and_toolchain(builds):
    first = cache.cubin_for(Combine(), SM_90)
    assert cache.cubin_for(Combine(), SM_90) == first
    assert builds.call_count == 1
    assert cache.cubin_for(Cumsum(), SM_90) != first
    assert cache.cubin_for(Cumsum(), (8, 0)) != cache.cubin_for(Cumsum(), SM_90)
    with mock.patch.object(cache, "_toolchain_digest", lambda: "edited"):
        cache.cubin_for(Combine(), SM_90)
    assert builds.call_count == 4


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: b"", lambda data: data[:-9] + b"x" * 9])
def test_a_damaged_entry_is_rebuilt(builds, damage):
    cache.cubin_for(Combine(), SM_90)
    (entry,) = cache.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    rebuilt = cache.cubin_for(Combine(), SM_90)
    assert rebuilt.startswith(ELF)
    assert cache.cubin_for(Combine(), SM_90) == rebuilt
    assert builds.call_count == 2


def test_an_unwritable_folder_only_warns(folder, capsys):
    folder.write_text("a file in the way, which stops root too")
    with pytest.warns(UserWarning, match="SSDNUMBA_CACHE_DIR"):
        assert cache.cubin_for(Combine(), SM_90).startswith(ELF)
    assert main(["precompile"]) == 2
    assert "cannot write" in capsys.readouterr().err


_SLOW_BUILD = f"""
import time
from ssdnumba.runtime import cache
from {Combine.__module__} import Combine
cache.compiler.build_apart = lambda *_: (print("built"), time.sleep(1), {ELF})[2]
print("ready", flush=True), input()
assert cache.cubin_for(Combine(), (9, 0)) == {ELF}
"""


def test_eight_processes_that_start_together_build_a_kernel_once():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", _SLOW_BUILD], **pipes) for _ in range(8)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 8
    for process in processes:
        print(file=process.stdin, flush=True)
    assert "".join(process.communicate()[0] for process in processes) == "built\n"
    assert [process.returncode for process in processes] == [0] * 8


def test_a_cache_that_another_user_filled_serves_without_a_write(folder, builds):
    before = os.umask(0o077)
    try:
        cubin = cache.cubin_for(Combine(), SM_90)
    finally:
        os.umask(before)
    (entry,) = cache.entries()
    assert entry.stat().st_mode & stat.S_IROTH
    assert all(each.stat().st_mode & stat.S_IXOTH for each in (folder, entry.parent))
    entry.with_suffix(".lock").unlink(missing_ok=True)

    def listing():
        return [(path, path.stat().st_ctime_ns) for path in (folder, *folder.rglob("*"))]

    untouched = listing()
    assert dict(cache.cubins_for([Combine()], SM_90)) == {Combine(): cubin}
    assert (listing(), builds.call_count) == (untouched, 1)


@pytest.mark.other_gpus
def test_precompile_needs_no_gpu_and_leaves_nothing_to_build(builds):
    command = [sys.executable, "-m", "ssdnumba", "precompile", "--dtype=float32", "--arch=sm_86", "--jobs=2"]
    subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    assert all(
        cache.cubin_for(variant, (8, 6)).startswith(ELF) for variant in kernels_for(Model(FLOAT32, 64, 128), (8, 6))
    )
    assert builds.call_count == 0


@pytest.mark.hopper
def test_a_precompiled_cache_runs_without_the_compiler():
    command = [sys.executable, "-m", "ssdnumba", "precompile"]
    subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    script = "from ssdnumba import cli, dsl; dsl.compiler.build_apart = None; exit(cli.main(['run']))"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "backend hopper" in printed


def test_missing_kernels_are_built_together_and_logged_once(caplog):
    both_building = threading.Barrier(2, timeout=60)
    with mock.patch.object(compiler, "build_apart", lambda *_: (both_building.wait(), ELF)[1]):
        for _ in range(2):
            assert dict(cache.cubins_for([Combine(), Cumsum()], SM_90, jobs=2)) == {Combine(): ELF, Cumsum(): ELF}
    assert [(record.levelname, "combine, cumsum" in record.message) for record in caplog.records] == [("WARNING", True)]


@pytest.mark.parametrize("file", ["dtypes.py", "dsl/cuda.py", "ops/decode/kernels/config.py"])
def test_any_file_of_the_package_changes_the_key(file):
    before, read = cache._toolchain_digest.__wrapped__(), Path.read_bytes
    with mock.patch.object(Path, "read_bytes", lambda path: read(path) + b"#" * path.match(f"ssdnumba/{file}")):
        assert cache._toolchain_digest.__wrapped__() != before


def test_precompile_from_a_program():
    with mock.patch.object(compiler, "build_apart", lambda *_: ELF):
        count = precompile([64, 80], 128, torch.bfloat16, backward=True, arch="sm_90")
        assert count == precompile([64, 80], dtype=np.dtype(BFLOAT16), backward=True, arch="sm_90a")
        assert len(cache.entries()) == count > precompile(backward=True, arch="sm_90")
    for wrong in ({"dtype": "int8"}, {"headdim": 0}, {"arch": "sm_70"}, {"like": ["ssd"]}):
        with pytest.raises(SSDError, match=re.escape(repr(*wrong.values()))):
            precompile(**{"arch": "sm_90"} | wrong)


@pytest.mark.parametrize("owner", ["torch", "the driver"])
def test_precompile_loads_onto_the_current_device(owner, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: owner == "torch")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(introspection, "current_device", lambda: 3 if owner == "the driver" else None)
    monkeypatch.setattr(introspection, "gpu_at", {3: Gpu("the fourth", SM_90, 132)}.get)
    monkeypatch.setattr(compiler, "build_apart", lambda *_: ELF)
    with mock.patch.object(introspection, "load") as load:
        precompile()
    load.assert_called_once_with(mock.ANY, 3)


@pytest.mark.gpu
def test_the_first_forward_of_training_builds_the_backward_too(monkeypatch):
    monkeypatch.undo()  # the usual cache
    loader.loaded.clear(), call.forget_plans()
    inputs = leaves_of(torch_inputs("hopper", 1, 200, 2))
    y, _ = adapter.ssd(**inputs)
    with mock.patch.object(loader, "cubins_for", side_effect=AssertionError("a new kernel")):
        y.backward(y.detach())
    assert inputs["x"].grad.any()
