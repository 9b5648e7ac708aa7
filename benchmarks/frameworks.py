"""What the JAX adapter and context parallelism cost beside a plain torch call."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks import oracle
from benchmarks.cases import CASES, Case
from benchmarks.report import Measurement, Row
from benchmarks.timing import device_microseconds
from benchmarks.training import ours, training_step
from ssdnumba_adapters import distributed

JAX_CALLS = 50


def _jax_microseconds(call: Callable[[], Any]) -> float:
    """Calls are queued ahead of the GPU, so their rate is the device's, unless the host is slower."""
    import jax

    times = []
    for _ in range(5):
        jax.block_until_ready(call())
        began = time.perf_counter()
        for _ in range(JAX_CALLS):
            results = call()
        jax.block_until_ready(results)
        times.append((time.perf_counter() - began) / JAX_CALLS * 1e6)
    return statistics.median(times)


def _jax(with_backward: bool) -> Row:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    from ssdnumba_adapters.jax import ssd

    sets = [CASES["mamba2-370m"].inputs(seed) for seed in range(2)]
    dy = torch.randn_like(sets[0]["x"])

    def step(arrays: Any, dy: Any) -> Any:
        y, pull_back = jax.vjp(lambda given: ssd(**given, dt_softplus=True)[0], arrays)
        return (y, pull_back(dy)[0]) if with_backward else (y, {})

    # Several calls in one program, as in a model, so that dispatch does not hide the device's time.
    program = jax.jit(lambda sets, dy: [step(arrays, dy) for arrays in sets])
    call = partial(
        program,
        [{name: jax.numpy.from_dlpack(t.clone()) for name, t in s.items()} for s in sets * 2],
        jax.numpy.from_dlpack(dy),
    )
    y, gradients = call()[0]
    expected = dict(zip(sets[0], training_step(ours, sets[0], dy), strict=True))
    if not torch.equal(torch.from_dlpack(y), ours(sets[0])[0]) or not all(
        torch.equal(torch.from_dlpack(g), expected[n]) for n, g in gradients.items()
    ):
        raise AssertionError("JAX's bits differ from torch's")
    took = _jax_microseconds(call) / (2 * len(sets))
    plain = device_microseconds(
        [partial(training_step, ours, s, dy) if with_backward else partial(ours, s) for s in sets]
    )
    return {
        "mamba2-370m": "forward and backward" if with_backward else "forward",
        "JAX us": took,
        "torch us": plain,
        "ratio": took / plain,
    }


def jax_adapter(_: list[Case]) -> list[Measurement]:
    return [partial(_jax, with_backward) for with_backward in (False, True)]


def _rank_work(case: Case, ranks: int) -> Row:
    """The last rank's work, without the all-gather: it is handed a buffer in which every rank has its message."""
    sets, gathered = [case.inputs(seed) for seed in range(2)], {}
    dy = torch.randn_like(sets[0]["x"])

    def gather(message: torch.Tensor, _: Any) -> torch.Tensor:
        if message.nbytes not in gathered:
            gathered[message.nbytes] = message.expand(ranks, *message.shape).contiguous()
        return gathered[message.nbytes]

    def parallel(tensors: Any) -> Any:
        return distributed.ssd(**tensors, dt_softplus=True)

    with (
        mock.patch.object(distributed, "_all_gather", gather),
        mock.patch.multiple(dist, is_initialized=lambda: True, get_rank=lambda _: ranks - 1),
    ):
        y, state = parallel(sets[0])
        start = _state_after(sets[0], ranks - 1)
        oracle.check_forward(sets[0] | {"initial_state": start}, y, state)
        forward = device_microseconds([partial(parallel, s) for s in sets])
        training = device_microseconds([partial(training_step, parallel, s, dy) for s in sets], replays=5)
    plain = device_microseconds([partial(ours, s) for s in sets])
    return {
        "slice": case.name,
        "ranks": ranks,
        "forward us": forward,
        "plain us": plain,
        "ratio": forward / plain,
        "training us": training,
        "training ratio": training
        / device_microseconds([partial(training_step, ours, s, dy) for s in sets], replays=5),
        "MB sent forward": min(gathered) / 1e6,
        "MB sent backward": max(gathered) / 1e6,
    }


def _state_after(tensors: Any, repeats: int) -> torch.Tensor:
    added = oracle.scan(tensors)[1]
    decay = (
        (torch.nn.functional.softplus(tensors["dt"].double() + tensors["dt_bias"]) * tensors["A"])
        .sum(1)
        .exp()[..., None, None]
    )
    return sum(added * decay**count for count in range(repeats))


def context_parallel(_: list[Case]) -> list[Measurement]:
    return [partial(_rank_work, CASES[name], ranks) for name in ("long-context", "bamba-prefill") for ranks in (8, 64)]
