"""Forward plus backward, through the torch adapter."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import oracle, peers
from benchmarks.cases import Case, Tensors
from benchmarks.report import Measurement, Row
from benchmarks.timing import device_microseconds, host_microseconds, peak_mebibytes
from ssdnumba_adapters.torch import ssd

REPEATS = 20

# mamba-ssm 2.3 on an H100, measured separately: microseconds, and peak MiB beyond the inputs.
MAMBA_SSM = {
    "mamba2-370m": (2866, 594),
    "mamba2-2.7b": (3279, 708),
    "nemotron-h-8b": (5661, 1416),
    "bamba-prefill": (5072, 1092),
    "long-context": (5280, 910),
    "short-prompt": (199, 33),
    "cutlass-default": (176, 29),
    "nemotron-nano": (3883, 816),
    "falcon-h1-7b": (1295, 369),
    "zamba2-2.7b": (2562, 540),
}


def training_step(scan: Callable[[Tensors], Any], tensors: Tensors, dy: torch.Tensor) -> tuple[torch.Tensor, ...]:
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    results = scan(leaves)
    return torch.autograd.grad(results[0], list(leaves.values()), dy)


def ours(tensors: Tensors, save_states: bool = False) -> Any:
    return ssd(**tensors, dt_softplus=True, save_states=save_states)


def _input_sets(case: Case) -> list[tuple[Tensors, torch.Tensor]]:
    return [(tensors, torch.randn_like(tensors["x"])) for tensors in map(case.inputs, range(2))]


def _measure(case: Case) -> Row:
    sets = _input_sets(case)
    calls = [partial(training_step, ours, *arguments) for arguments in sets]
    gradients = calls[0]()
    error = oracle.check_gradients(*sets[0], gradients)
    saving = [partial(training_step, partial(ours, save_states=True), *arguments) for arguments in sets]
    if not all(all(map(torch.equal, call(), gradients)) for call in [calls[0], saving[0]] * REPEATS):
        raise AssertionError(f"{case.name}: the gradients differ between runs")
    took, (their_time, their_memory) = device_microseconds(calls, replays=7), MAMBA_SSM[case.name]
    with torch.autograd.set_multithreading_enabled(False):  # without the two hand-overs to autograd's own thread
        one_thread = host_microseconds(calls[0], calls=20)
    return {
        "case": case.name,
        "ssdnumba us": took,
        "save_states us": device_microseconds(saving, replays=7),
        "times mamba-ssm": their_time / took,
        "peak MiB": peak_mebibytes(calls[0]),
        "mamba-ssm MiB": their_memory,
        "host us": host_microseconds(calls[0], calls=20),
        "host us, one thread": one_thread,
        "error": error,
    }


def _measure_mamba_ssm(case: Case) -> Row:
    sets, row = _input_sets(case), {"case": case.name}
    for chunk in peers.CHUNK_SIZES:
        calls = [partial(training_step, partial(peers.mamba_scan, chunk_size=chunk), *arguments) for arguments in sets]
        row |= {f"chunk {chunk}, us": device_microseconds(calls), f"chunk {chunk}, peak MiB": peak_mebibytes(calls[0])}
    return row


def training(cases: list[Case]) -> list[Measurement]:
    return [partial(_measure, case) for case in cases]


def mamba_ssm_training(cases: list[Case]) -> list[Measurement]:
    """Measures `MAMBA_SSM` again. It is a suite of its own because Triton compiles for many minutes."""
    if not peers.mamba_ssm():
        raise SystemExit("this suite needs mamba-ssm, which is not installed")
    return [partial(_measure_mamba_ssm, case) for case in cases]
