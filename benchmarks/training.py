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


def ours(tensors: Tensors) -> Any:
    return ssd(**tensors, dt_softplus=True)


def _measure(case: Case) -> Row:
    sets = [
        (case.inputs(seed), torch.randn(case.batch, case.seqlen, case.nheads, case.headdim, device="cuda").bfloat16())
        for seed in range(2)
    ]
    calls = [partial(training_step, ours, *arguments) for arguments in sets]
    gradients = calls[0]()
    error = oracle.check_gradients(*sets[0], gradients)
    if not all(all(map(torch.equal, calls[0](), gradients)) for _ in range(REPEATS)):
        raise AssertionError(f"{case.name}: the gradients differ between runs")
    took, (their_time, their_memory) = device_microseconds(calls, replays=7), MAMBA_SSM[case.name]
    row = {
        "case": case.name,
        "ssdnumba us": took,
        "target us": their_time / (3.5 if case.is_large else 2),
        "times mamba-ssm": their_time / took,
        "peak MiB": peak_mebibytes(calls[0]),
        "mamba-ssm MiB": their_memory,
        "host us": host_microseconds(calls[0], calls=20),
        "error": error,
    }
    if peers.mamba_ssm():
        steps = (
            [partial(training_step, partial(peers.mamba_scan, chunk_size=chunk), *s) for s in sets]
            for chunk in peers.CHUNK_SIZES
        )
        row["mamba-ssm us, this run"] = min(map(device_microseconds, steps))
    return row


def training(cases: list[Case]) -> list[Measurement]:
    return [partial(_measure, case) for case in cases]
