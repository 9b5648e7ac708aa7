"""`MixerPool` beside the calls beneath it."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch

import ssdnumba
from benchmarks import oracle
from benchmarks.cases import Case
from benchmarks.mixer import BOUNDS, STEP_BYTES, STEP_SIZES, first_token, zero_states
from benchmarks.report import Measurement, Row
from benchmarks.timing import device_microseconds
from ssdnumba.ops.decode.spec import CAPACITY


def _step(nheads: int, ngroups: int, dtype: torch.dtype, batch: int) -> Row:
    """Over whole cycles of the buffer, whose rows start at different fills. The layers rotate past L2."""
    case, rows = Case("step", batch, 1, nheads, ngroups), torch.randperm(batch, device="cuda")
    given, want = case.mixer_inputs(0) | {"headdim": case.headdim, "ngroups": ngroups}, first_token(case)
    state_bytes = batch * nheads * case.headdim * case.dstate * dtype.itemsize
    zxbcdt, layers = given.pop("zxbcdt")[:, 0], max(2, STEP_BYTES // state_bytes)

    def beneath(has_buffer: bool) -> Callable[[Any], Any]:
        conv_state, state = zero_states(case, dtype)
        buffer = ssdnumba.step_buffer(state, ngroups, zxbcdt.dtype) if has_buffer else None
        return lambda rows: ssdnumba.mixer_step(conv_state, state, zxbcdt, **given, state_indices=rows, buffer=buffer)

    ways = {
        "plain": partial(beneath, has_buffer=False),
        "buffered": partial(beneath, has_buffer=True),
        "pool": lambda: partial(ssdnumba.MixerPool(batch, **given, state_dtype=dtype).step, zxbcdt),
    }
    times, leads = {}, [torch.where(rows % CAPACITY >= lead, rows, -1) for lead in range(1, CAPACITY)]
    for name, make in ways.items():
        steps = [make() for _ in range(layers)]
        oracle.require_close("the step", steps[0](rows)[:1], want, None, BOUNDS.outputs)
        for step, some_rows in product(steps, leads):
            step(some_rows)
        times[f"{name} us"] = device_microseconds([partial(step, rows) for step in steps] * CAPACITY, replays=7)
    over = times["pool us"] / min(times["plain us"], times["buffered us"]) - 1
    return {"call": f"step, {nheads} heads in {ngroups}, {dtype}", "batch": batch} | times | {"% over": 100 * over}


def _prefill(batch: int, seqlen: int, continues: bool) -> Row:
    case, rows = Case("prefill", batch, seqlen, 80), torch.randperm(batch, device="cuda")
    offsets, ours, theirs = torch.arange(batch + 1, device="cuda") * seqlen, [], []
    for seed in range(2):
        given, (conv_state, state) = (
            case.mixer_inputs(seed) | {"headdim": case.headdim},
            zero_states(case, torch.float32),
        )
        zxbcdt = given.pop("zxbcdt").flatten(0, 1)[None]
        pool = ssdnumba.MixerPool(batch, **given)
        ours.append(partial(pool.prefill, zxbcdt, rows, cu_seqlens=offsets, from_rows=rows if continues else None))
        given |= {"final_conv_state": conv_state, "final_state": state, "state_indices": rows}
        given |= {"initial_conv_state": conv_state, "initial_state": state} if continues else {}
        theirs.append(partial(ssdnumba.mixer, zxbcdt, **given, cu_seqlens=offsets))
    oracle.require_close("the prefill", ours[0](), theirs[0]()[0].double(), None, BOUNDS.outputs)
    plain, pool_us = device_microseconds(theirs), device_microseconds(ours)
    call = f"{'a later turn' if continues else 'prefill'} of {seqlen}, 80 heads"
    return {"call": call, "batch": batch, "plain us": plain, "pool us": pool_us, "% over": 100 * (pool_us / plain - 1)}


def pool(_: list[Case]) -> list[Measurement]:
    prefills = product([(1, 8192), (16, 512), (1, 2048), (1, 512)], (False, True))
    return [
        *(partial(_step, *sizes) for sizes in STEP_SIZES),
        *(partial(_prefill, *shape, continues) for shape, continues in prefills),
    ]
