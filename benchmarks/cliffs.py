"""Calls off the usual shapes: other head sizes and dtypes, the portable backend, uneven packing, and new lengths."""

import random
import statistics
import time
from functools import partial
from itertools import accumulate, pairwise

import torch

import ssdnumba
from benchmarks import oracle
from benchmarks.cases import CASES, Case, Tensors
from benchmarks.forward import input_sets, timed
from benchmarks.report import Measurement, Row
from benchmarks.special import figure
from benchmarks.timing import device_microseconds
from benchmarks.training import ours, training_step
from ssdnumba.accuracy import BOUNDS
from ssdnumba.dtypes import BFLOAT16
from ssdnumba_adapters.mamba_ssm import mamba_chunk_scan_combined

COMMON, LONG, PACKED = CASES["mamba2-370m"], Case("long", 1, 32768, 24), Case("packed", 1, 32768, 80)


def _forward(name: str, case: Case, dtype: torch.dtype = torch.bfloat16, backend: str | None = None) -> Row:
    return figure(name, timed(input_sets(case, dtype=dtype), backend=backend)[0], "us")


def _mixed_dtypes() -> Row:
    sets = [tensors | {name: tensors[name].float() for name in "BC"} for tensors in input_sets(COMMON)]
    return figure("float32 B and C with bfloat16 x, mamba2-370m", timed(sets)[0], "us")


def _training_with_documents() -> Row:
    sets, seq_idx = input_sets(COMMON), torch.arange(COMMON.seqlen, device="cuda").repeat(COMMON.batch, 1) // 500
    scan, dy = partial(mamba_chunk_scan_combined, chunk_size=256, seq_idx=seq_idx), torch.randn_like(sets[0]["x"])
    calls = [partial(training_step, lambda t: [scan(**t, dt_softplus=True)], tensors, dy) for tensors in sets]
    second = {name: tensor.double().requires_grad_() for name, tensor in _part(sets[0], 500, 1000).items()}
    (want,) = torch.autograd.grad(oracle.scan(second)[0], second["x"], dy[:, 500:1000].double())
    dx = dict(zip(sets[0], calls[0](), strict=True))["x"]
    oracle.require_close("dx", dx[:, 500:1000], want, 2, BOUNDS[BFLOAT16].gradients)
    return figure("mamba2-370m with documents of 500 tokens, training", device_microseconds(calls, replays=7), "us")


def _training(name: str, dtype: torch.dtype, gated: bool = False) -> Row:
    sets = input_sets(COMMON, dtype=dtype, gated=gated)
    dy = torch.randn_like(sets[0]["x"])
    calls = [partial(training_step, ours, tensors, dy) for tensors in sets]
    oracle.check_gradients(sets[0], dy, calls[0]())
    return figure(name, device_microseconds(calls, replays=7), "us")


def _part(tensors: Tensors, start: int, stop: int) -> Tensors:
    return {name: tensor[:, start:stop] if tensor.ndim > 1 else tensor for name, tensor in tensors.items()}


def _packed(name: str, lengths: list[int]) -> Row:
    sets, offsets = input_sets(PACKED), [0, *accumulate(lengths)]
    options = {"cu_seqlens": torch.tensor(offsets, device="cuda"), "dt_softplus": True}
    calls = [partial(ssdnumba.ssd, **tensors, **options, return_final_state=False) for tensors in sets]
    y, states = calls[0]()[0], ssdnumba.ssd(**sets[0], **options)[1]
    for index, (start, stop) in list(enumerate(pairwise(offsets)))[:3]:
        if stop > start:
            oracle.check_forward(_part(sets[0], start, stop), y[:, start:stop], states[index, None])
    if y[:, offsets[-1] :].any():
        raise AssertionError("the padding is not 0")
    return figure(f"packed, {name}", device_microseconds(calls), "us")


def _varlen_states() -> Row:
    sets, offsets = input_sets(PACKED), torch.arange(0, PACKED.seqlen + 1, 512, device="cuda")
    marks = {"cu_seqlens": offsets, "seq_idx": torch.arange(PACKED.seqlen, device="cuda")[None] // 512}
    scan = partial(mamba_chunk_scan_combined, chunk_size=256, **marks, dt_softplus=True, return_varlen_states=True)
    y, states = scan(**sets[0])
    oracle.check_forward(_part(sets[0], 1024, 1536), y[:, 1024:1536], states[2:3])
    took = device_microseconds([partial(scan, **tensors) for tensors in sets])
    return figure("64 sequences of 512 with return_varlen_states", took, "us")


def _checkpoints() -> Row:
    sets, rows = input_sets(PACKED), torch.arange(8, device="cuda")
    pool = torch.empty(16, PACKED.nheads, PACKED.headdim, PACKED.dstate, device="cuda")
    scan = partial(
        ssdnumba.ssd,
        dt_softplus=True,
        cu_seqlens=torch.arange(9, device="cuda") * 4096,
        final_state=pool,
        state_indices=rows,
    )
    saving = partial(scan, checkpoint_offsets=torch.full_like(rows, 3000), checkpoint_indices=rows + 8)
    oracle.check_forward(_part(sets[0], 0, 3000), saving(**sets[0])[0][:, :3000], pool[8:9])
    without, took = (device_microseconds([partial(call, **tensors) for tensors in sets]) for call in (scan, saving))
    return figure("checkpoints in 8 packed sequences of 4,096", 100 * (took / without - 1), "% more", f"{took:.0f} us")


def _new_length(name: str, shortest: int, longest: int) -> Row:
    tensors, times = Case("new", 1, longest, 80).inputs(0), []
    for length in random.Random(0).sample(range(shortest, longest), 200):
        given = _part(tensors, 0, length)
        torch.cuda.synchronize()
        began = time.perf_counter()
        ssdnumba.ssd(**given, dt_softplus=True)
        times.append(1e6 * (time.perf_counter() - began))
    return figure(f"host time at a new length, {name}", statistics.median(times), "us")


def cliffs(_: list[Case]) -> list[Measurement]:
    return [
        partial(_forward, "8 x 4,096 tokens, 64 heads of 32", Case("", 8, 4096, 64, headdim=32)),
        partial(_forward, "8 x 4,096 tokens, 128 heads of 16", Case("", 8, 4096, 128, headdim=16)),
        partial(_training, "mamba2-370m with z, training", torch.bfloat16, gated=True),
        _training_with_documents,
        partial(_forward, "float32, mamba2-370m", COMMON, torch.float32),
        partial(_training, "float32, mamba2-370m, training", torch.float32),
        partial(_forward, "float32, 1 x 32,768 tokens, 24 heads", LONG, torch.float32),
        _mixed_dtypes,
        partial(_forward, "portable, mamba2-370m", COMMON, backend="portable"),
        partial(_forward, "portable, 1 x 32,768 tokens, 24 heads", LONG, backend="portable"),
        partial(_packed, "one of 30,268 and 500 of 5", [30268] + [5] * 500),
        partial(_packed, "8 of 4,096 and 504 empty", [4096] * 8 + [0] * 504),
        partial(_packed, "all padding", [0] * 512),
        _varlen_states,
        _checkpoints,
        partial(_new_length, "100 to 2,000 tokens", 100, 2000),
        partial(_new_length, "8,000 to 32,000 tokens", 8000, 32000),
    ]
