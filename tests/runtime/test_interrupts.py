"""Ctrl-C at any point, and one thread's compilation beside another's calls."""

import contextlib
import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import ssdnumba
from ssdnumba.runtime import call, loader, program
from tests.torch_inputs import assert_equal, torch_inputs


def interrupted_at(count, function):
    """Raises before the `count`th bytecode that runs in the launcher. Returns whether it got that far."""
    counter = itertools.count()

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(counter) == count:
            raise KeyboardInterrupt
        return trace if frame.f_code is program._PackedLaunch.__call__.__code__ else None

    with contextlib.suppress(KeyboardInterrupt):
        sys.settrace(trace)
        function()
    sys.settrace(None)
    return next(counter) > count


@pytest.mark.hopper
def test_an_interrupt_anywhere_in_a_launch_spoils_no_later_call():
    ours, other, side = (
        torch_inputs("hopper", 1, 200, 2),
        torch_inputs("hopper", 1, 200, 2, seed=1),
        torch.cuda.Stream(),
    )
    want, hits = ssdnumba.ssd(**ours), 0
    for count in range(800):
        hits += interrupted_at(count, lambda: ssdnumba.ssd(**other, stream=side))
        assert_equal(ssdnumba.ssd(**ours), want)
    assert 100 < hits < 800


_INTERRUPT_THE_FIRST_BUILD = """
import os, signal, sys
from ssdnumba.ops.scan.kernels.config import Combine
from ssdnumba.runtime import cache

signal.signal(signal.SIGALRM, signal.default_int_handler)
for delay in (0.01, 0.05, 0.1, 0.3, 0.6):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        cache.cubin_for(Combine(), (9, 0))
        signal.pause()
    except KeyboardInterrupt:
        pass
assert cache.cubin_for(Combine(), (9, 0)).startswith(b"\\x7fELF")
assert "numba" not in sys.modules
"""


@pytest.mark.compiler
def test_an_interrupted_first_build_is_simply_repeated(tmp_path, monkeypatch):
    monkeypatch.setenv("SSDNUMBA_CACHE_DIR", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", _INTERRUPT_THE_FIRST_BUILD], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_a_thread_that_compiles_stalls_no_other():
    started, may_end, real = threading.Event(), threading.Event(), loader.cubins_for

    def slowly(kernel, capability):
        started.set()
        assert may_end.wait(60), "the other thread was stalled"
        return real(kernel, capability)

    loader.loaded.clear(), call.forget_plans()
    ssdnumba.cumsum(ones := torch.ones(9, device="cuda"))
    with mock.patch.object(loader, "cubins_for", slowly), ThreadPoolExecutor(1) as thread:
        compiling = thread.submit(ssdnumba.ssd, **torch_inputs("hopper", 1, 10, 2))
        assert started.wait(60)
        assert ssdnumba.cumsum(ones[:5])[-1] == 5  # a new plan, of a kernel that is loaded
        may_end.set()
        compiling.result()
