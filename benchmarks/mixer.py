"""Everything between a layer's projections, and its convolution and norm alone."""

import random
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch

import ssdnumba
from benchmarks import oracle
from benchmarks.cases import Case, Tensors
from benchmarks.report import Measurement, Row
from benchmarks.timing import device_microseconds, floor_microseconds, peak_mebibytes
from ssdnumba.accuracy import MIXER_BOUNDS
from ssdnumba.dtypes import BFLOAT16
from ssdnumba_adapters.mamba_ssm import mamba_split_conv1d_scan_combined

BOUNDS = MIXER_BOUNDS[BFLOAT16]
# Microseconds of mamba-ssm and causal-conv1d, forward and then backward or training. They were measured
# separately on an H100; docs/performance.md names the commits.
PEERS = {
    "mamba2-370m": {"mixer": (929, 3971), "conv1d": (124, 308), "rmsnorm": (136, 378)},
    "mamba2-2.7b": {"mixer": (1077, 4471), "conv1d": (162, 294), "rmsnorm": (193, 434)},
    "nemotron-h-8b": {"mixer": (1791, 8124), "conv1d": (293, 527), "rmsnorm": (279, 1104)},
}
PEERS_STEPS = {1: (2.3, 2.1), 16: (4.3, 2.2), 64: (10.6, 2.8), 256: (34.1, 4.4)}  # by batch: convolution, norm
STEP_BYTES = 2**27  # of states in turn, so that none is still in L2
_HEADS = (32, 1, torch.float32), (80, 1, torch.float32), (128, 8, torch.float32), (128, 8, torch.bfloat16)
STEP_SIZES = [(*heads, batch) for heads in _HEADS for batch in (1, 4, 16, 64, 256)]


def _check(name: str, exact: Callable[..., Any], tensors: Tensors, dy: Any, y: Any, gradients: Any) -> None:
    """A row at a time, since float64 takes much memory. The first tensor and z have rows."""
    by_row, found = {next(iter(tensors)), "z"}, {key: [] for key in tensors}
    for row in range(len(dy)):
        rows = {key: each[row : row + 1] if key in by_row else each for key, each in tensors.items()}
        leaves = {key: each.detach().double().requires_grad_() for key, each in rows.items()}
        want = exact(leaves)
        oracle.require_close(name, y[row].detach(), want[0].detach(), None, BOUNDS.outputs)
        for key, each in zip(
            leaves, torch.autograd.grad(want[0], list(leaves.values()), dy[row].double()), strict=True
        ):
            found[key].append(each)
    for key, parts in found.items():
        want = torch.cat(parts) if key in by_row else sum(parts)
        oracle.require_close(f"the gradient of {name}'s {key}", gradients[key], want, None, BOUNDS.gradients)


def _forward(case: Case, t: Tensors, seq_idx: Any = None) -> Any:
    return mamba_split_conv1d_scan_combined(
        t["zxbcdt"], t["conv_weight"], t["conv_bias"], t["dt_bias"], t["A"], t["D"], 256, rmsnorm_eps=1e-5,
        rmsnorm_weight=t["norm_weight"], headdim=case.headdim, ngroups=case.ngroups, norm_before_gate=False,
        seq_idx=seq_idx,
    )  # fmt: skip


def _train(case: Case, dy: Any, tensors: Tensors, seq_idx: Any = None) -> Any:
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    y = _forward(case, leaves, seq_idx)
    return y, dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))


def _checked_times(case: Case, lengths: list[int]) -> tuple[float, float, float]:
    """Forward, training and its peak memory, with documents of these lengths in each row."""

    def exact(t: Tensors) -> Any:
        documents = (t | {"zxbcdt": each} for each in t["zxbcdt"].split(lengths, 1))
        return torch.cat([oracle.mixer(each, headdim=case.headdim, ngroups=case.ngroups) for each in documents], 1)

    labels = torch.arange(len(lengths), dtype=torch.int32).repeat_interleave(torch.tensor(lengths))
    seq_idx = labels.repeat(case.batch, 1).cuda() if len(lengths) > 1 else None
    sets = [case.mixer_inputs(seed) for seed in range(2)]
    forward = partial(_forward, case, seq_idx=seq_idx)
    dy = torch.randn_like(forward(sets[0]))
    train = partial(_train, case, dy, seq_idx=seq_idx)
    _check("the mixer", exact, {"zxbcdt": None} | sets[0], dy, *train(sets[0]))
    forward_us, training_us = (device_microseconds([partial(call, each) for each in sets]) for call in (forward, train))
    return forward_us, training_us, peak_mebibytes(partial(train, sets[0]))


def _fused(case: Case) -> Row:
    *times, peak = _checked_times(case, [case.seqlen])
    row: Row = {"case": case.name}
    for name, ours, theirs in zip(("forward", "training"), times, PEERS[case.name]["mixer"], strict=True):
        row |= {f"{name} us": ours, f"{name}, times mamba-ssm's speed": theirs / ours}
    return row | {"peak MiB": peak}


def _with_documents(case: Case) -> Row:
    shifts = random.Random(0)
    cuts = [cut + shifts.randint(-128, 128) for cut in range(512, case.seqlen, 512)]
    forward, training, peak = _checked_times(case, [stop - start for start, stop in pairwise([0, *cuts, case.seqlen])])
    return {"case": f"{case.name}, documents", "forward us": forward, "training us": training, "peak MiB": peak}


def _part(case: Case, name: str) -> Row:
    """On slices of the projection."""
    inner, sets = case.nheads * case.headdim, []
    for seed in range(2):
        given = case.mixer_inputs(seed)
        z, xBC, _ = given["zxbcdt"].tensor_split([inner, -case.nheads], -1)
        of_conv = {"x": xBC, "weight": given["conv_weight"], "bias": given["conv_bias"]}
        sets.append(
            of_conv
            if name == "conv1d"
            else {"x": xBC[..., :inner].contiguous(), "z": z, "weight": given["norm_weight"]}
        )
    options = {"activation": "silu"} if name == "conv1d" else {"group_size": inner // case.ngroups}
    forward, backward = (partial(getattr(ssdnumba, each), **options) for each in (name, f"{name}_backward"))
    dy, y = torch.randn_like(sets[0]["x"]).contiguous(), forward(**sets[0])
    exact = oracle.conv1d if name == "conv1d" else partial(oracle.rmsnorm, **options)
    _check(name, lambda t: exact(**t), sets[0], dy, y[0] if name == "conv1d" else y, backward(dy, **sets[0])._asdict())
    row: Row = {"case": case.name, "part": name}
    passes = ("forward", forward, 1), ("backward", partial(backward, dy), 2)
    for (label, call, times_moved), theirs in zip(passes, PEERS[case.name][name], strict=True):
        took = device_microseconds([partial(call, **each) for each in sets])
        floor = floor_microseconds([dy, *[*sets[0].values()] * times_moved])
        row |= {f"{label} us": took, f"{label}, share of floor": floor / took, f"{label}, peer us": theirs}
    return row


def _step(batch: int) -> Row:
    case = Case("step", batch, 1, 128, 8)
    given, inner, rows = case.mixer_inputs(0), case.nheads * case.headdim, torch.randperm(batch, device="cuda")
    zxbcdt, weight, bias = given.pop("zxbcdt")[:, 0], given["conv_weight"], given["conv_bias"]
    z, xBC, _ = zxbcdt.tensor_split([inner, -case.nheads], -1)
    count = min(32, max(2, STEP_BYTES // (3 * xBC.nbytes)))
    states = [xBC.new_zeros(batch, 3, xBC.shape[1]).mT for _ in range(count)]
    convolve = partial(ssdnumba.conv1d_step, x=xBC, weight=weight, bias=bias, activation="silu", state_indices=rows)
    want = oracle.conv1d(xBC[:, None], weight, bias)[:, 0]
    oracle.require_close("the step", convolve(states[0]), want, None, BOUNDS.outputs)
    y = torch.randn_like(z)
    normalise = partial(ssdnumba.rmsnorm, y, given["norm_weight"], z=z, group_size=inner // case.ngroups)
    oracle.require_close(
        "the norm", normalise(), oracle.rmsnorm(y, given["norm_weight"], z, inner // case.ngroups), None, BOUNDS.outputs
    )
    return {
        "batch": batch,
        "conv1d_step us": device_microseconds([partial(convolve, state) for state in states], calls_per_graph=32),
        "its peer": PEERS_STEPS[batch][0],
        "rmsnorm us": device_microseconds([normalise], calls_per_graph=32),
        "the norm's peer": PEERS_STEPS[batch][1],
    }


def first_token(case: Case) -> torch.Tensor:
    """Its y in the first row."""
    exact = {name: tensor.double() for name, tensor in case.mixer_inputs(0).items()}
    return oracle.mixer(exact | {"zxbcdt": exact["zxbcdt"][:1]}, headdim=case.headdim, ngroups=case.ngroups)[:, 0]


def zero_states(case: Case, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    channels = case.nheads * case.headdim + 2 * case.ngroups * case.dstate
    conv_state = torch.zeros(case.batch, 3, channels, device="cuda", dtype=torch.bfloat16).mT
    return conv_state, torch.zeros(case.batch, case.nheads, case.headdim, case.dstate, device="cuda", dtype=dtype)


def _whole_step(nheads: int, ngroups: int, dtype: torch.dtype, batch: int) -> Row:
    """In pools that rotate past L2."""
    case, rows = Case("step", batch, 1, nheads, ngroups), torch.randperm(batch, device="cuda")
    given, sizes = case.mixer_inputs(0), {"headdim": case.headdim, "ngroups": ngroups}
    zxbcdt = given.pop("zxbcdt")[:, 0]
    conv_state, state = zero_states(case, dtype)
    step = partial(ssdnumba.mixer_step, zxbcdt=zxbcdt, **given, **sizes, state_indices=rows)
    calls = [partial(step, conv_state.clone(), state.clone()) for _ in range(max(2, STEP_BYTES // state.nbytes))]
    oracle.require_close("the step", calls[0]()[:1], first_token(case), None, BOUNDS.outputs)
    return {"batch": batch, "heads": f"{nheads} in {ngroups}, {dtype}", "mixer_step us": device_microseconds(calls)}


def _residual_norm(rows: int, channels: int) -> Row:
    """A bfloat16 x and a float32 residual."""
    weight = torch.randn(channels, device="cuda", dtype=torch.bfloat16)
    pairs = [
        (torch.randn(rows, channels, device="cuda").bfloat16(), torch.randn(rows, channels, device="cuda"))
        for _ in range(2)
    ]
    y, total = ssdnumba.add_rmsnorm(*pairs[0], weight)
    want = torch.nn.functional.rms_norm(pairs[0][0].double() + pairs[0][1], [channels], weight.double(), 1e-5)
    oracle.require_close("y", y, want, None, BOUNDS.outputs)
    forward = device_microseconds([partial(ssdnumba.add_rmsnorm, *pair, weight) for pair in pairs])
    backward = partial(ssdnumba.add_rmsnorm_backward, weight=weight, dtotal=total, residual_dtype="float32")
    backward_us, floor = (
        device_microseconds([partial(backward, *pair) for pair in pairs]),
        floor_microseconds([y, total] * 2),
    )
    return {
        "case": f"{rows} x {channels}", "part": "add_rmsnorm",
        "forward us": forward, "forward, share of floor": floor / forward,
        "backward us": backward_us, "backward, share of floor": (floor + floor_microseconds([total])) / backward_us,
    }  # fmt: skip


def fused(cases: list[Case]) -> list[Measurement]:
    return [partial(measure, case) for measure in (_fused, _with_documents) for case in cases if case.name in PEERS]


def parts(cases: list[Case]) -> list[Measurement]:
    found = [partial(_part, case, name) for name in ("conv1d", "rmsnorm") for case in cases if case.name in PEERS]
    return [*found, *(partial(_residual_norm, *shape) for shape in [(32768, 1024), (16384, 2560), (16384, 4096)])]


def step(_: list[Case]) -> list[Measurement]:
    return [*(partial(_step, batch) for batch in PEERS_STEPS), *(partial(_whole_step, *sizes) for sizes in STEP_SIZES)]
