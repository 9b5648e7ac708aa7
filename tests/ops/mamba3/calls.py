"""Mamba-3's functions with each state as four tensors, their inputs, and what they should give."""

import math
from itertools import pairwise

import numpy as np
import torch

import ssdnumba
from ssdnumba.accuracy import MIXER_BOUNDS
from ssdnumba.dtypes import BFLOAT16, FLOAT32, accumulation_dtype
from ssdnumba.ops.mamba3.spec import BACKWARD, FORWARD, parts_of
from ssdnumba.samples import mamba3_inputs
from tests.criterion import assert_meets_criterion
from tests.harness import run
from tests.ops.scan.recurrence import noisy_scans, rounding_between_states

INITIAL, FINAL, DFINAL, STATE = map(parts_of, ("initial_state", "final_state", "dfinal_state", "state"))
BY_TOKEN = ("x", "dt", "log_decay", "B", "C", "trap", "angles", "z")


def with_tuples(tensors):
    for name in ("initial_state", "dfinal_state", "state"):
        if tensors.keys() & set(parts := parts_of(name)):
            tensors = {key: tensors[key] for key in tensors if key not in parts} | {
                name: tuple(map(tensors.get, parts))
            }
    return tensors


def _run(function, spec, backend, inputs, styles, options):
    def flat(**tensors):
        *first, last = function(**with_tuples(tensors))
        return (*first, *(last or [None] * 4))

    found = zip(spec.outputs, run(flat, backend, inputs, styles, **options), strict=True)
    return {out.name: result for out, result in found if result is not None}


def of_forward(inputs):
    return {name: array for name, array in inputs.items() if name != "dy" and name not in DFINAL}


def forward(backend, inputs, styles=None, **options):
    return _run(ssdnumba.mamba3, FORWARD, backend, of_forward(inputs), styles, options)


def backward(backend, inputs, styles=None, **options):
    return _run(ssdnumba.mamba3_backward, BACKWARD, backend, inputs, styles, options)


def step(backend, inputs, styles=None):
    return run(lambda **tensors: ssdnumba.mamba3_step(**with_tuples(tensors)), backend, inputs, styles)


def random_state(names, rows, inputs, seed=1):
    random, (nheads, headdim), dstate = np.random.default_rng(seed), inputs["x"].shape[-2:], inputs["B"].shape[-1]
    shapes, dtype = (
        (inputs["angles"].shape[-1:], (headdim, dstate), (dstate,), (headdim,)),
        accumulation_dtype(inputs["x"].dtype),
    )
    return {
        name: random.normal(0, 1, (rows, nheads, *shape)).astype(dtype)
        for name, shape in zip(names, shapes, strict=True)
    }


def inputs_for(lengths, dtype=BFLOAT16, sizes=(4, 16, 2, 32, 8), batch=None, padding=0, states=True, seed=0):
    """With `dy`. `sizes` are nheads, headdim, ngroups, dstate and nangles. Without a `batch` they are packed."""
    inputs = mamba3_inputs(batch or 1, sum(lengths) + padding, *sizes, dtype, seed)
    inputs["dy"] = np.random.default_rng(seed + 1).normal(0, 1, inputs["x"].shape).astype(dtype)
    if batch is None:
        inputs["cu_seqlens"] = np.cumsum([0, *lengths], dtype=np.int32)
    if states:
        inputs |= random_state(INITIAL, batch or len(lengths), inputs) | random_state(
            DFINAL, batch or len(lengths), inputs, 2
        )
    return inputs


def _plain(t, rounded):
    """The recurrence in torch, with pairs of channels as complex numbers."""
    x, dt, mix, (_, seqlen, nheads, headdim) = t["x"], t["dt"], t["trap"].sigmoid(), t["x"].shape
    B, C = (t[name].repeat_interleave(nheads // t[name].shape[2], 2) + t.get(f"{name}_bias", 0) for name in "BC")
    added, dstate = dt[..., None] * math.pi * t["angles"].tanh(), B.shape[3]
    spans = [(slice(None), 0, seqlen)]
    if "cu_seqlens" in t:
        spans = [(slice(i, i + 1), *bounds) for i, bounds in enumerate(pairwise(map(int, t["cu_seqlens"])))]
    outputs, finals, width = [x[:, :0]], [], 2 * added.shape[3]
    for rows, start, stop in spans:
        shapes = (width // 2,), (headdim, dstate), (dstate,), (headdim,)
        angle, S, last_k, last_x = (
            t[name][rows] if name in t else x.new_zeros(len(x), nheads, *shape)
            for name, shape in zip(INITIAL, shapes, strict=True)
        )
        angles = torch.cat([angle[:, None], added[:, start:stop]], 1).cumsum(1)
        turned = []
        for values in (B[:, start:stop], C[:, start:stop]):
            pairs = torch.complex(values[..., 0:width:2], values[..., 1:width:2]) * (1j * angles[:, 1:]).exp()
            turned.append(rounded(torch.cat([torch.view_as_real(pairs).flatten(3), values[..., width:]], 3)))
        scalars = (each[:, start:stop, :, None, None] for each in (mix * dt, (1 - mix) * dt, t["log_decay"].exp()))
        lost = rounding_between_states(S, t["log_decay"][:, start:stop].sum(1).exp(), rounded)
        for own, earlier, decay, v, k, q in zip(
            *(each.unbind(1) for each in (*scalars, x[:, start:stop], *turned)), strict=True
        ):
            S = decay * (S + rounded(earlier * last_x[..., None] * last_k[:, :, None])) + rounded(
                own * v[..., None] * k[:, :, None]
            )
            outputs.append((rounded(S) @ q[..., None])[:, None, ..., 0])
            last_k, last_x = k, v
        finals.append((angles[:, -1], S + lost, last_k, last_x))
    y = torch.cat(outputs, 1)
    end = y.shape[1]
    y = rounded(y + t["D"].reshape(nheads, -1) * x[:, :end] if "D" in t else y)
    y = y * torch.nn.functional.silu(t["z"][:, :end]) if "z" in t else y
    return torch.cat([y, torch.zeros_like(x[:, end:])], 1), *map(torch.cat, zip(*finals, strict=True))


def expected(inputs, rounded=lambda values: values):
    """The results and the gradients in float64. `rounded` gets the values that a GPU rounds."""
    # Autograd would spread the NaN of the padding.
    tensors = {name: torch.from_numpy(np.array(array, float)).nan_to_num(0) for name, array in inputs.items()}
    leaves = {name: tensors[name].requires_grad_() for name in of_forward(inputs) if name != "cu_seqlens"}
    results = _plain(tensors, rounded)
    loss = sum((result * tensors.get(name, 0)).sum() for name, result in zip(("dy", *DFINAL), results, strict=True))
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    names = "out", *FINAL, *(f"d{name}" for name in leaves)
    return {name: each.detach().numpy() for name, each in zip(names, (*results, *gradients), strict=True)}


def assert_same_angles(got, want, bound):
    assert ((got >= 0) & (got.astype(float) < math.tau)).all()
    assert abs(np.exp(1j * got.astype(float)) - np.exp(1j * want)).max(initial=0) <= bound


def assert_right(found, inputs):
    """Against the NumPy reference, and gradients against autograd, within the mixer's bounds."""
    y, final = ssdnumba.reference.mamba3(**with_tuples(of_forward(inputs)))
    wanted = expected(inputs) | dict(zip(("out", *FINAL), (y, *final), strict=True))
    bounds, runs = MIXER_BOUNDS[inputs["x"].dtype], noisy_scans(expected, inputs, {})
    for name, got in found.items():
        if name == "final_state_angle":
            assert_same_angles(got, wanted[name], min(bounds.outputs, MIXER_BOUNDS[FLOAT32].outputs))
        else:
            assert_meets_criterion(
                got, wanted[name], bounds.gradients if name[0] == "d" else bounds.outputs, runs, name
            )


def check(backend, inputs, styles=None, **options):
    found = forward(backend, inputs, styles, **options) | backward(backend, inputs, styles, **options)
    assert found.keys() == {"out", *FINAL, *(f"d{name}" for name in of_forward(inputs) if name != "cu_seqlens")}
    assert_right(found, inputs)
    return found
