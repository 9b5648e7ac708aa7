"""The forward: the standard cases, their other forms, and a sweep for cliffs."""

from functools import partial
from typing import Any

import torch

import ssdnumba
from benchmarks import oracle, peers
from benchmarks.cases import Case, Tensors
from benchmarks.report import Measurement, Row
from benchmarks.timing import CALLS_PER_GRAPH, device_microseconds, floor_microseconds

SWEEP_HEADS, SWEEP_BATCHES = (8, 12, 16, 24, 32, 48, 64, 80, 96, 128, 144, 192, 256), (1, 2, 3, 4, 8, 16, 32)
SWEEP_LENGTHS = (2048, 4096, 8192, 32768, 131072)
SWEEP_SMALLEST, SWEEP_LARGEST = 100e6, 36e9  # bytes moved


def input_sets(case: Case, **options: Any) -> list[Tensors]:
    return [case.inputs(seed, **options) for seed in range(2)]


def timed(sets: list[Tensors], **options: Any) -> tuple[float, float, float]:
    """Our time, the floor's, and the error."""
    calls = [partial(ssdnumba.ssd, **tensors, dt_softplus=True, **options) for tensors in sets]
    results = calls[0]()
    error = oracle.check_forward(sets[0], *results)
    return device_microseconds(calls), floor_microseconds([*sets[0].values(), *results]), error


def _standard(case: Case) -> Row:
    sets = input_sets(case)
    ours, floor, error = timed(sets)
    peer = None
    if peers.mamba_ssm():
        peer = min(
            device_microseconds([partial(peers.mamba_scan, s, chunk) for s in sets]) for chunk in peers.CHUNK_SIZES
        )
    return {
        "case": case.name,
        "ssdnumba us": ours,
        "floor us": floor,
        "% of floor": 100 * floor / ours,
        "mamba-ssm us": peer,
        "workspace MiB": ssdnumba.explain(**sets[0]).workspace_bytes / 2**20,
        "error": error,
    }


def standard(cases: list[Case]) -> list[Measurement]:
    return [partial(_standard, case) for case in cases]


def _chunked_microseconds(sets: list[Tensors]) -> float:
    def to_chunks(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.movedim(1, -1).unflatten(-1, (-1, 128)).contiguous()

    calls = []
    for tensors in sets:
        dt = torch.nn.functional.softplus(tensors["dt"] + tensors["dt_bias"])
        tensors = tensors | {"dt": dt.bfloat16(), "log_decay": (dt * tensors["A"]).bfloat16()}
        chunks = [to_chunks(tensors[name]) for name in ("x", "dt", "log_decay", "B", "C")]
        calls.append(partial(ssdnumba.ssd_chunked, *chunks, D=tensors["D"]))
    y, state = calls[-1]()
    oracle.check_forward(tensors, y.flatten(-2).movedim(-1, 1), state)
    return device_microseconds(calls)


def _forms(case: Case) -> Row:
    plain, floor, _ = timed(input_sets(case))
    gated, gated_floor, _ = timed(input_sets(case, gated=True))
    half = timed(input_sets(case, dtype=torch.float16))[0]
    chunked = _chunked_microseconds(input_sets(case))
    return {
        "case": case.name,
        "% of floor": 100 * floor / plain,
        "with z us": gated,
        "with z % of floor": 100 * gated_floor / gated,
        "float16 / bfloat16": half / plain,
        "ssd_chunked us": chunked,
        "CUTLASS / ssd_chunked": case.cutlass and case.cutlass / chunked,
    }


def forms(cases: list[Case]) -> list[Measurement]:
    """With z, in float16, and in CUTLASS's layout."""
    return [partial(_forms, case) for case in cases]


def _sweep_point(case: Case) -> tuple[float, float]:
    """Its time and the floor's. The last row's last head is checked, which is enough beside the standard cases."""
    moved = 4 * case.batch * case.seqlen * case.nheads * case.headdim
    sets = input_sets(case) if moved < 1e9 else [case.inputs(0)]  # one large set is far past L2 anyway
    y, state = ssdnumba.ssd(**sets[0], dt_softplus=True)
    part = {name: t[-1:, :, -1:] if t.ndim > 1 else t[-1:] for name, t in sets[0].items()}
    oracle.check_forward(part, y[-1:, :, -1:], state[-1:, -1:], chunk=2048)
    floor = floor_microseconds([*sets[0].values(), y, state])
    calls = [partial(ssdnumba.ssd, **tensors, dt_softplus=True, out=y, final_state=state) for tensors in sets]
    return device_microseconds(calls, replays=3, calls_per_graph=CALLS_PER_GRAPH if moved < 1e9 else 2), floor


def _sweep_heads(nheads: int) -> Row:
    points = [Case("", batch, seqlen, nheads) for batch in SWEEP_BATCHES for seqlen in SWEEP_LENGTHS]
    shares = {}
    for case in points:
        if SWEEP_SMALLEST < case.batch * case.seqlen * (258 * nheads + 512) < SWEEP_LARGEST:
            ours, floor = _sweep_point(case)
            shares[case.batch, case.seqlen] = 100 * floor / ours
    worst = min(shares, key=shares.__getitem__)
    short, long = (_sweep_point(Case("", 1, seqlen, nheads))[0] for seqlen in (12800, 128000))
    return {
        "heads": nheads,
        "points": len(shares),
        "worst % of floor": shares[worst],
        "at batch x tokens": f"{worst[0]} x {worst[1]}",
        "best % of floor": max(shares.values()),
        "time for 10 x tokens": long / short,
    }


def sweep(_: list[Case]) -> list[Measurement]:
    return [partial(_sweep_heads, nheads) for nheads in SWEEP_HEADS]
