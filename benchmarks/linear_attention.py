"""Gated linear attention on the scan, beside flash-linear-attention when that is installed."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import oracle
from benchmarks.cases import Case, Tensors
from benchmarks.report import Measurement, Row
from benchmarks.timing import device_microseconds, peak_mebibytes
from benchmarks.training import training_step
from ssdnumba.accuracy import BOUNDS
from ssdnumba.dtypes import BFLOAT16
from ssdnumba_adapters.torch import ssd

CASE = Case("gated linear attention", 8, 2048, 32, ngroups=32, headdim=128, dstate=128)

Attention = Callable[[Tensors], Any]  # of x, B and C, which are v, k and q, and of any log_decay


def _inputs(seed: int, by_token: bool, rates: torch.Tensor) -> tuple[Tensors, Tensors]:
    """The attention's, and what the oracle needs besides."""
    drawn = CASE.inputs(seed)
    gates = torch.nn.functional.logsigmoid(drawn["dt"].float() + 3)
    tensors = {name: drawn[name] for name in ("x", "B", "C")} | ({"log_decay": gates} if by_token else {})
    return tensors, {"dt": torch.ones_like(gates), "log_decay": rates.expand_as(gates)}


def _ours(steps: torch.Tensor, rates: torch.Tensor, tensors: Tensors) -> Any:
    return ssd(**tensors, dt=steps, A=rates, return_final_state=False)


def _theirs(rates: torch.Tensor, tensors: Tensors) -> Any:
    attention = importlib.import_module("fla.ops.simple_gla").chunk_simple_gla
    decay = {"g": tensors["log_decay"]} if "log_decay" in tensors else {"g_gamma": rates}
    return attention(tensors["C"], tensors["B"], tensors["x"], **decay, scale=1.0)


def _measure(is_ours: bool, by_token: bool) -> Row:
    rates = torch.zeros(CASE.nheads, device="cuda") if by_token else -torch.logspace(-3, -1, CASE.nheads, device="cuda")
    (first, constants), (second, _) = (_inputs(seed, by_token, rates) for seed in range(2))
    steps, dy = torch.ones(1, device="cuda").expand_as(constants["dt"]), torch.randn_like(first["x"])
    attention: Attention = partial(_ours, steps, rates) if is_ours else partial(_theirs, rates)
    row: Row = {
        "decay": "for each token" if by_token else "for each head",
        "library": "ssdnumba" if is_ours else "flash-linear-attention",
    }
    oracle.require_close("y", attention(first)[0], oracle.scan(constants | first)[0], 2, BOUNDS[BFLOAT16].outputs)
    row["forward us"] = device_microseconds([partial(attention, tensors) for tensors in (first, second)])
    calls = [partial(training_step, attention, tensors, dy) for tensors in (first, second)]
    try:
        gradients = calls[0]()
    except RuntimeError as error:  # on Hopper it refuses a decay for each token with some releases of Triton
        if is_ours:
            raise
        return row | {"with backward us": f"refused: {str(error)[:40]}"}
    oracle.check_gradients(first, dy, gradients, constants)
    return row | {"with backward us": device_microseconds(calls, replays=7), "peak MiB": peak_mebibytes(calls[0])}


def linear_attention(_: list[Case]) -> list[Measurement]:
    libraries = (True, False) if importlib.util.find_spec("fla") else (True,)
    return [partial(_measure, is_ours, by_token) for is_ours in libraries for by_token in (False, True)]
