"""A server's prefill: packed prompts whose offsets are on the GPU, and pools of states that are updated in place."""

from functools import partial
from itertools import accumulate, pairwise

import torch

import ssdnumba
from benchmarks import oracle
from benchmarks.cases import PREFILLS, Case
from benchmarks.forward import input_sets
from benchmarks.mixer import BOUNDS, zero_states
from benchmarks.report import Measurement, Row
from benchmarks.timing import device_microseconds, floor_microseconds


def _measure(name: str, nheads: int, ngroups: int) -> Row:
    offsets = [0, *accumulate(PREFILLS[name])]
    case = Case(name, 1, offsets[-1], nheads, ngroups)
    conv_pool, pool = zero_states(Case(name, len(offsets) - 1, 1, nheads, ngroups), torch.float32)
    rows = torch.randperm(len(pool), device="cuda")
    given = {"cu_seqlens": torch.tensor(offsets, device="cuda"), "state_indices": rows}
    given |= {"initial_state": pool, "final_state": pool}

    sets = input_sets(case)
    scans = [partial(ssdnumba.ssd, **tensors, **given, dt_softplus=True) for tensors in sets]
    y, _ = scans[0]()
    for row, (start, stop) in zip(rows, pairwise(offsets), strict=True):
        part = {key: tensor[:, start:stop] if tensor.ndim > 1 else tensor for key, tensor in sets[0].items()}
        oracle.check_forward(part, y[:, start:stop], pool[row, None])
    floor = floor_microseconds([*sets[0].values(), y, pool, pool])

    sizes, projections = {"headdim": case.headdim, "ngroups": ngroups}, [case.mixer_inputs(seed) for seed in range(2)]
    given |= {"initial_conv_state": conv_pool, "final_conv_state": conv_pool}
    mixers = [partial(ssdnumba.mixer, **tensors, **given, **sizes) for tensors in projections]
    pool.zero_()
    exact = {key: tensor.double() for key, tensor in projections[0].items()}
    want = [oracle.mixer(exact | {"zxbcdt": part}, **sizes) for part in exact["zxbcdt"].split(PREFILLS[name], 1)]
    oracle.require_close("the mixer", mixers[0]()[0], torch.cat(want, 1), None, BOUNDS.outputs)
    return {
        "prompts": name,
        "heads": f"{nheads} in {ngroups}",
        "ssd us": device_microseconds(scans),
        "floor us": floor,
        "mixer us": device_microseconds(mixers),
    }


def prefill(_: list[Case]) -> list[Measurement]:
    others = [partial(_measure, "one of 8,192", *heads) for heads in ((128, 8), (24, 1))]
    return [*(partial(_measure, name, 80, 1) for name in PREFILLS), *others]
