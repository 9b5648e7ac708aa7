"""Decode steps, with states that rotate past L2."""

import itertools
from functools import partial
from typing import Any

import torch

from benchmarks import oracle, peers
from benchmarks.cases import Case
from benchmarks.report import Measurement, Row
from benchmarks.timing import copy_rate, device_microseconds, host_microseconds
from ssdnumba.accuracy import BOUNDS
from ssdnumba.dtypes import BFLOAT16
from ssdnumba.ops.decode.spec import CAPACITY
from ssdnumba_adapters.torch import ssd_flush, ssd_step, step_buffer

ROTATING_BYTES = 200 << 20


def _measure(batch: int, dtype: torch.dtype) -> Row:
    case = Case("decode", batch, 1, 128, 8)
    tensors, shape = case.inputs(0), (batch, case.nheads, case.headdim, case.dstate)
    token = {name: tensor[:, 0] if tensor.ndim > 1 else tensor for name, tensor in tensors.items()}
    token |= {name: token[name][..., None].expand(*token[name].shape, case.headdim) for name in ("dt", "D", "dt_bias")}
    token["A"] = token["A"][:, None, None].expand(shape[1:])
    first = torch.randn(shape, device="cuda").to(dtype)
    states = [first.clone() for _ in range(max(2, ROTATING_BYTES // first.nbytes))]
    calls = [partial(ssd_step, state, **token, dt_softplus=True) for state in states]

    want_y, want_state = oracle.scan(tensors | {"initial_state": first})
    oracle.require_close("y", calls[0]()[:, None], want_y, 2, BOUNDS[BFLOAT16].outputs)
    oracle.require_close("the state", states[0], want_state, 1, BOUNDS[BFLOAT16].outputs)
    ours, one_pass = device_microseconds(calls), device_microseconds([state.neg_ for state in states])
    peer = peers.mamba_ssm("selective_state_update")
    return {
        "state": f"{dtype}, batch {batch}",
        "ssdnumba us": ours,
        "one pass us": one_pass,
        "% of one pass": 100 * one_pass / ours,
        "mamba-ssm us": peer
        and device_microseconds([partial(peer.selective_state_update, s, **token, dt_softplus=True) for s in states]),
        "with indices us": device_microseconds(
            [partial(call, state_indices=torch.randperm(batch, device="cuda")) for call in calls]
        ),
        "host us": host_microseconds(calls[0], calls=50),
    }


def decode(_: list[Case]) -> list[Measurement]:
    return [partial(_measure, batch, dtype) for dtype in (torch.float32, torch.bfloat16) for batch in (1, 16, 256)]


def _buffered_microseconds(batch: int, dtype: torch.dtype, tokens: int) -> float:
    """For a step, over whole cycles of the buffer. The rows start at different fills."""
    case, rows = Case("decode", batch, 2 * CAPACITY, 128, 8), torch.randperm(batch, device="cuda")
    tensors, first = case.inputs(0), torch.randn(batch, case.nheads, case.headdim, case.dstate, device="cuda").to(dtype)
    pools = [first.clone() for _ in range(max(2, ROTATING_BYTES // first.nbytes))]
    buffers = [step_buffer(pool, case.ngroups, torch.bfloat16, tokens) for pool in pools]

    def step(index: int, start: int = 0, indices: torch.Tensor = rows) -> Any:
        given = {name: t[:, start : start + tokens] if t.ndim > 1 else t for name, t in tensors.items()}
        return ssd_step(pools[index], **given, dt_softplus=True, state_indices=indices, buffer=buffers[index])

    y = torch.cat([step(0, start) for start in range(0, case.seqlen, tokens)], 1)
    some = {name: t[:8] if t.ndim > 1 else t for name, t in tensors.items()}
    oracle.require_close(
        "y", y[:8], oracle.scan(some | {"initial_state": first[rows[:8]]})[0], 2, BOUNDS[BFLOAT16].outputs
    )
    cycle = CAPACITY // tokens
    for index, lead in itertools.product(range(len(pools)), range(cycle)):
        step(index, indices=torch.where(rows % cycle >= lead, rows, -1))
    return device_microseconds([partial(step, index) for index in range(len(pools))] * cycle, replays=5)


def _buffered(batch: int, dtype: torch.dtype) -> Row:
    one, four = (_buffered_microseconds(batch, dtype, tokens) for tokens in (1, 4))
    return {
        "state": f"{dtype}, batch {batch}",
        "one token us": one,
        "one read us": batch * 128 * 64 * 128 * dtype.itemsize / copy_rate(),
        "four tokens us": four,
        "four / one": four / one,
    }


def buffered(_: list[Case]) -> list[Measurement]:
    return [partial(_buffered, batch, dtype) for dtype in (torch.float32, torch.bfloat16) for batch in (1, 16, 64, 256)]


def _drift(decay: float) -> Row:
    """Of a bfloat16 state after 4,096 tokens, for heads whose typical dt A is `decay`."""
    tensors = Case("drift", 1, 4096, 8).inputs(0)
    tensors["A"] = decay / torch.nn.functional.softplus(tensors["dt"][0].float() + tensors["dt_bias"]).mean(0)
    want, row = oracle.scan(tensors)[1], dict[str, Any]({"typical dt A": str(decay)})
    for name in ("plain", "buffered"):
        state = torch.zeros_like(want, dtype=torch.bfloat16)
        buffer = step_buffer(state, 1, torch.bfloat16) if name == "buffered" else None
        for token in range(4096):
            given = {name: t[:, token] if t.ndim > 1 else t for name, t in tensors.items()}
            ssd_step(state, **given, dt_softplus=True, buffer=buffer)
        if buffer is not None:
            ssd_flush(state, buffer, tensors["A"])
        row[f"{name}, error in %"] = 100 * float((state - want).norm() / want.norm())
    return row


def drift(_: list[Case]) -> list[Measurement]:
    return [partial(_drift, decay) for decay in (-0.1, -0.01, -0.001, -0.0001)]
