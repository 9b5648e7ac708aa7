"""One decode step, with states that rotate past L2."""

from functools import partial

import torch

from benchmarks import oracle, peers
from benchmarks.cases import Case
from benchmarks.report import Measurement, Row
from benchmarks.timing import device_microseconds, host_microseconds
from ssdnumba.accuracy import BOUNDS
from ssdnumba.dtypes import BFLOAT16
from ssdnumba_adapters.torch import ssd_step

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
        "host us": host_microseconds(calls[0], calls=50),
    }


def decode(_: list[Case]) -> list[Measurement]:
    return [partial(_measure, batch, dtype) for dtype in (torch.float32, torch.bfloat16) for batch in (1, 16, 256)]
