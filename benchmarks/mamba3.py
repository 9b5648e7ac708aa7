"""Mamba-3's `mamba3_siso_combined` and its step, beside mamba-ssm's when that is installed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks import oracle, peers
from benchmarks.cases import Case, Tensors
from benchmarks.decode import ROTATING_BYTES
from benchmarks.report import Measurement, Row
from benchmarks.timing import copy_rate, device_microseconds, peak_mebibytes
from benchmarks.training import training_step
from ssdnumba.accuracy import MIXER_BOUNDS
from ssdnumba.dtypes import BFLOAT16
from ssdnumba_adapters.mamba_ssm import mamba3_siso_combined
from ssdnumba_adapters.torch import mamba3, mamba3_step

CASE, ANGLES, BOUNDS = Case("mamba3", 8, 2048, 64), 32, MIXER_BOUNDS[BFLOAT16]
BY_TOKEN = "x", "dt", "log_decay", "B", "C", "trap", "angles", "z"


def inputs(case: Case, seed: int, shares_angles: bool = True) -> Tensors:
    """As mamba-ssm's layer starts out. That copies the angles for each head, in float32."""
    drawn, softplus = case.inputs(seed), torch.nn.functional.softplus
    dt = softplus(drawn["dt"].float() + drawn["dt_bias"])
    angles = torch.randn(case.batch, case.seqlen, 1, ANGLES, device="cuda", dtype=torch.bfloat16)
    angles = angles.expand(-1, -1, case.nheads, -1)
    return {name: drawn[name] for name in ("x", "B", "C", "D")} | {
        "dt": dt,
        "log_decay": -dt * softplus(torch.randn_like(dt)),
        "trap": torch.randn_like(drawn["dt"]),
        "angles": angles if shares_angles else angles.float(),
        "z": torch.randn_like(drawn["x"]),
        "B_bias": 1 + 0.3 * torch.randn(case.nheads, case.dstate, device="cuda"),
        "C_bias": 1 + 0.3 * torch.randn(case.nheads, case.dstate, device="cuda"),
    }


def in_their_order(t: Tensors) -> list[torch.Tensor]:
    scalars = (t[name].movedim(-1, 1) for name in ("log_decay", "dt", "trap"))
    return [t["C"], t["B"], t["x"], *scalars, t["C_bias"], t["B_bias"], t["angles"], t["D"], t["z"]]


def _errors(function: Callable[[Tensors], Any], tensors: Tensors, dy: torch.Tensor, bounded: bool) -> Row:
    """The largest relative errors. mamba-ssm's gradients are reported, and not held to our bounds."""
    leaves = {name: tensor.double().requires_grad_() for name, tensor in tensors.items()}
    want = oracle.mamba3(leaves)
    expected = torch.autograd.grad(want, list(leaves.values()), dy.double())
    gradients = zip(leaves, training_step(function, tensors, dy), expected, strict=True)
    bound = BOUNDS.gradients if bounded else 1
    return {
        "error of y": oracle.require_close("y", function(tensors)[0], want.detach(), None, BOUNDS.outputs),
        "of gradients": max(
            oracle.require_close(f"the gradient of {name}", *pair, None, bound) for name, *pair in gradients
        ),
    }


def _scan(library: str, combined: Callable[..., Any], shares_angles: bool) -> Row:
    def function(tensors: Tensors) -> Any:
        return (combined(*in_their_order(tensors)),)

    sets = [inputs(CASE, seed, shares_angles) for seed in range(2)]
    dy = torch.randn_like(sets[0]["x"])
    errors = _errors(function, sets[0], dy, library == "ssdnumba")
    calls = [partial(training_step, function, t, dy) for t in sets]
    return {
        "angles": "a broadcast" if shares_angles else "float32 for each head",
        "library": library,
        "forward us": device_microseconds([partial(function, tensors) for tensors in sets]),
        "with backward us": device_microseconds(calls, replays=7),
        "peak MiB": peak_mebibytes(calls[0]),
        **errors,
    }


def _step(batch: int) -> Row:
    tensors = inputs(Case("mamba3", batch, 3, CASE.nheads), 0)
    prompt, token = (tensors | {name: tensors[name][:, part] for name in BY_TOKEN} for part in (slice(2), 2))
    first = mamba3(**prompt)[1]
    size = sum(part.nbytes for part in first)
    states = [tuple(part.clone() for part in first) for _ in range(max(2, ROTATING_BYTES // size))]
    calls = [partial(mamba3_step, state, **token) for state in states]
    oracle.require_close("y", calls[0](), oracle.mamba3(tensors)[:, 2], None, BOUNDS.outputs)
    took = device_microseconds(calls)
    floor = 2 * size / copy_rate()
    indices = torch.randperm(batch, device="cuda")
    peer = peers.mamba_ssm("mamba3.mamba3_siso_step")
    theirs = [each.contiguous() for each in in_their_order(token)]
    return {
        "batch": batch,
        "ssdnumba us": took,
        "floor us": floor,
        "% of the floor": 100 * floor / took,
        "with indices us": device_microseconds([partial(call, state_indices=indices) for call in calls]),
        "mamba-ssm's Triton step us": peer
        and device_microseconds([partial(peer.mamba3_siso_step, *theirs, state) for state in states]),
    }


def scan(_: list[Case]) -> list[Measurement]:
    libraries = {"ssdnumba": mamba3_siso_combined}
    if peer := peers.mamba_ssm("mamba3.mamba3_siso_combined"):
        libraries["mamba-ssm"] = peer.mamba3_siso_combined
    return [partial(_scan, *library, shares_angles) for shares_angles in (True, False) for library in libraries.items()]


def step(_: list[Case]) -> list[Measurement]:
    return [partial(_step, batch) for batch in (1, 16, 256)]


def run_peer() -> None:
    """Once for each form of the angles, for its kernels to be compiled."""
    combined = peers.mamba_ssm("mamba3.mamba3_siso_combined").mamba3_siso_combined
    for tensors in (inputs(CASE, 0, shares_angles) for shares_angles in (True, False)):
        dy = combined(*in_their_order(tensors))
        training_step(lambda leaves: (combined(*in_their_order(leaves)),), tensors, dy)
