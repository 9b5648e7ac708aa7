"""Figures that stand alone: packed sequences, the repack, and the host's costs."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from itertools import pairwise

import torch

import ssdnumba
from benchmarks import oracle
from benchmarks.cases import CASES, Case
from benchmarks.forward import input_sets
from benchmarks.report import Measurement, Row
from benchmarks.timing import device_microseconds, floor_microseconds, host_microseconds
from ssdnumba.runtime.launches import WORKSPACE
from ssdnumba.runtime.program import Program

_FIRST_CALL = """
import sys, time, torch
from benchmarks.cases import CASES
tensors = {name: t.requires_grad_(sys.argv[1] == "training") for name, t in CASES["mamba2-370m"].inputs(0).items()}
torch.cuda.synchronize()
began = time.perf_counter()
from ssdnumba_adapters.torch import ssd
imported = time.perf_counter()
y, _ = ssd(**tensors)
if y.requires_grad:
    y.backward(y.detach())
torch.cuda.synchronize()
print(imported - began, time.perf_counter() - imported)
"""


def figure(name: str, value: float, unit: str, note: str = "") -> Row:
    return {"figure": name, "value": value, "unit": unit, "note": note}


def _packed() -> Row:
    sets = input_sets(Case("packed", 1, 32768, 80))
    offsets = [0, *sorted((torch.randperm(32767)[:63] + 1).tolist()), 32768]
    on_gpu = torch.tensor(offsets, device="cuda", dtype=torch.int32)
    calls = [partial(ssdnumba.ssd, **tensors, dt_softplus=True, cu_seqlens=on_gpu) for tensors in sets]
    y, states = calls[0]()
    for index, (start, stop) in enumerate(pairwise(offsets)):
        part = {name: tensor[:, start:stop] if tensor.ndim > 1 else tensor for name, tensor in sets[0].items()}
        oracle.check_forward(part, y[:, start:stop], states[index : index + 1])
    ours, floor = device_microseconds(calls), floor_microseconds([*sets[0].values(), y, states])
    return figure("32,768 tokens in 64 packed sequences, 80 heads", 100 * floor / ours, "% of floor", f"{ours:.0f} us")


def _repack() -> Row:
    """The copy's launch alone, taken from the plan."""
    tensors = Case("repack", 8, 4095, 32).inputs(0)
    sources = [tensors["x"].permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2) for _ in range(2)]
    plan = ssdnumba.explain(**tensors | {"x": sources[0]})
    target = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
    program = Program(plan.launches[:1], target.get_device())

    def copy(source: torch.Tensor) -> None:
        program.run({"x": source.data_ptr(), WORKSPACE: target.data_ptr()}, torch.cuda.current_stream().cuda_stream)

    copy(sources[0])
    if not torch.equal(target[: sources[0].nbytes].view(torch.bfloat16), tensors["x"].flatten()):
        raise AssertionError("the repack is wrong")
    ours = device_microseconds([partial(copy, source) for source in sources])
    share = 100 * floor_microseconds(sources) / ours
    return figure("repack of a time-fastest x with 4095 tokens", share, "% of copy rate", f"{ours:.0f} us")


def _host(name: str) -> Row:
    call = partial(ssdnumba.ssd, **CASES[name].inputs(0), dt_softplus=True)
    return figure(f"host time of an eager call, {name}", host_microseconds(call), "us")


def _host_with_expandable_segments(name: str) -> Row:
    """Torch reads that setting when it starts."""
    script = f"from benchmarks.special import _host; print(_host({name!r})['value'])"
    environment = os.environ | {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    printed = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True).stdout
    return figure(f"host time of an eager call, {name}, expandable segments", float(printed), "us")


def _first_call(cache: "tempfile.TemporaryDirectory[str]", kind: str, state: str) -> Row:
    environment = os.environ | {"SSDNUMBA_CACHE_DIR": cache.name}
    printed = subprocess.run(
        [sys.executable, "-c", _FIRST_CALL, kind], env=environment, capture_output=True, check=True
    ).stdout
    importing, calling = map(float, printed.split())
    return figure(f"first {kind} call, {state} cache", calling, "s", f"after {importing:.2f} s of import")


def special(_: list[Case]) -> list[Measurement]:
    return [
        _packed,
        _repack,
        *(partial(_host, name) for name in ("mamba2-370m", "mamba2-2.7b", "long-context", "short-prompt")),
        partial(_host_with_expandable_segments, "short-prompt"),
    ]


def first_call(_: list[Case]) -> list[Measurement]:
    forward, training = tempfile.TemporaryDirectory(), tempfile.TemporaryDirectory()
    return [
        partial(_first_call, forward, "forward", "cold"),
        partial(_first_call, forward, "forward", "warm"),
        partial(_first_call, training, "training", "cold"),
    ]
