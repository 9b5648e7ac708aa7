"""Gradients by float64 autograd through the plain recurrence, and the contract's bounds on ours."""

import math
from itertools import pairwise

import numpy as np
import torch

from ssdnumba import reference
from ssdnumba.accuracy import BOUNDS, GRADIENT_ROUNDINGS, element_bounds, summing_error, worst_error, worst_share
from ssdnumba.dtypes import FLOAT16
from ssdnumba.ops.scan.spec import Gradients

SAVE_INTERVAL = 128  # tokens over which the gradient of a decay is a difference of sums
HEAD_AXES = {"x": 2, "dt": 2, "B": 2, "C": 2, "z": 2, "initial_state": 1}


def plain_scan(
    x,
    dt,
    A,
    B,
    C,
    D=None,
    z=None,
    dt_bias=None,
    initial_state=None,
    cu_seqlens=None,
    dt_softplus=False,
    dt_limit=(0.0, math.inf),
    log_decay=None,
):
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (torch.logaddexp(dt, dt.new_zeros(())) if dt_softplus else dt).clamp(*dt_limit)
    B, C = (tensor.repeat_interleave(x.shape[2] // tensor.shape[2], 2) for tensor in (B, C))
    spans = [(0, x.shape[1])] if cu_seqlens is None else list(pairwise(map(int, cu_seqlens)))
    decay = (dt * A if log_decay is None else log_decay).exp()
    tokens = list(zip(*(tensor.unbind(1) for tensor in (x, dt, decay, B, C)), strict=True))
    outputs, states = [x[:, :0]], [x.new_zeros(0, *x.shape[2:], B.shape[3])]
    starts = [initial_state] if cu_seqlens is None or initial_state is None else initial_state.split(1)
    for index, (start, stop) in enumerate(spans):
        state = x.new_zeros(len(x), *x.shape[2:], B.shape[3]) if initial_state is None else starts[index]
        for u, step, factor, b, c in tokens[start:stop]:
            state = state * factor[..., None, None] + (step[..., None] * u)[..., None] * b[..., None, :]
            outputs.append((state @ c[..., None])[..., 0][:, None])
        states.append(state)
    y = torch.cat(outputs, 1)
    end = y.shape[1]
    y = y if D is None else y + D.reshape(len(D), -1) * x[:, :end]
    y = y if z is None else y * torch.nn.functional.silu(z[:, :end])
    return torch.cat([y, torch.zeros_like(x[:, end:])], 1), torch.cat(states)


def expected_gradients(inputs, **options):
    tensors = {name: torch.from_numpy(np.array(array, float)) for name, array in inputs.items()}
    dy, dfinal_state = tensors.pop("dy"), tensors.pop("dfinal_state", torch.zeros(()))
    leaves = {name: tensors[name].requires_grad_() for name in (*Gradients._fields, "log_decay") if name in tensors}
    y, state = plain_scan(**tensors, **options)
    loss = (y * dy).sum() + (state * dfinal_state).sum() + sum(leaf.flatten()[:0].sum() for leaf in leaves.values())
    return dict(zip(leaves, (found.numpy() for found in torch.autograd.grad(loss, list(leaves.values()))), strict=True))


def _magnitudes(inputs, at_least, options):
    """The gradients over absolute values. Also those that dt, A and dt_bias get through the decays nearby."""
    given = {name: array for name, array in inputs.items() if name not in ("dy", "dfinal_state")}
    true, limits = reference.Scan.of(**given, **options), options.get("dt_limit", (0.0, math.inf))
    scan = true.absolute(at_least)

    def size(name):
        return np.maximum(abs(inputs.get(name, np.zeros(())).astype(float)), at_least)

    terms = {name: getattr(scan, name) for name in ("x", "dt", "B", "C", "D", "initial_state", "log_decay")}
    terms |= {"A": size("A"), "dy": size("dy") * scan.gate, "dfinal_state": size("dfinal_state")}
    M = expected_gradients(terms | {name: inputs[name] for name in inputs.keys() & {"cu_seqlens"}})
    unclipped = reference.Scan.of(**given, **options | {"dt_limit": (-math.inf, math.inf)}).dt
    slope = np.maximum(
        (unclipped == np.clip(unclipped, *limits)) * (-np.expm1(-unclipped) if options.get("dt_softplus") else 1),
        at_least,
    )

    def through_decay(da, direct):
        dt = (direct + size("A") * da) * slope
        return {"dt": dt, "A": (scan.dt * da).sum((0, 1)), "dt_bias": dt.sum((0, 1))}

    if "z" in inputs:
        opening = np.exp(-np.logaddexp(0, -inputs["z"].astype(float)))
        gate_slope = np.maximum(opening * (1 + size("z") * (1 - opening)), at_least)
        M["z"] = size("dy") * scan._replace(gate=gate_slope).run()[0]
    if "D" in inputs:
        M["D"] = M["D"].reshape(inputs["D"].shape)
    sums = np.pad(M["log_decay"], ((0, 0), (SAVE_INTERVAL + 1, SAVE_INTERVAL), (0, 0))).cumsum(1)
    return M | through_decay(M["log_decay"], M["dt"]), through_decay(
        sums[:, 2 * SAVE_INTERVAL + 1 :] - sums[:, : -2 * SAVE_INTERVAL - 1], 0
    )


def gradient_bounds(inputs, **options):
    """For every element, on any input."""
    (M, nearby), (U, _), x = _magnitudes(inputs, 0, options), _magnitudes(inputs, 1, options), inputs["x"]
    terms = x.shape[0] * x.shape[1] + x.shape[2] * x.shape[3] + inputs["B"].shape[3]
    return {
        name: element_bounds(x.dtype, inputs[name].dtype, GRADIENT_ROUNDINGS, terms, M[name], U[name])
        + summing_error(x.dtype, terms) * nearby.get(name, 0)
        for name in Gradients._fields
        if name in inputs
    }


def typical_norm(name, inputs, options):
    """Of a parameter's gradient, over random signs of the results' gradients."""
    random, norms = np.random.default_rng(0), []
    for _ in range(8):
        flipped = {
            n: inputs[n] * random.choice([-1, 1], inputs[n].shape) for n in ("dy", "dfinal_state") if n in inputs
        }
        norms.append(np.square(expected_gradients(inputs | flipped, **options)[name]).sum())
    return np.sqrt(np.mean(norms))


def with_output_gradients(inputs, seed=5, on_state=True):
    random, x = np.random.default_rng(seed), inputs["x"]
    nseqs = len(inputs["cu_seqlens"]) - 1 if "cu_seqlens" in inputs else len(x)
    state = {"dfinal_state": random.standard_normal((nseqs, *x.shape[2:], inputs["B"].shape[3]), np.float32)}
    return inputs | {"dy": random.standard_normal(x.shape).astype(x.dtype)} | (state if on_state else {})


def assert_gradients_match(gradients, inputs, is_random=False, is_ordinary=True, **options):
    """Every element is within its bound, and on ordinary inputs so is the L2 error of each head with 64 elements.

    A gradient is held to the L2 bound of x's dtype, or of its own if that is coarser.
    """
    expected, x, for_elements = expected_gradients(inputs, **options), inputs["x"], gradient_bounds(inputs, **options)
    is_ordinary &= not is_random or (
        min(x.shape[3], inputs["B"].shape[3]) >= 8 and np.count_nonzero(expected["x"]) >= 64 * x.shape[2]
    )
    for name, got in gradients._asdict().items():
        if name not in inputs:
            assert got is None
            continue
        want, axis, bounds = expected[name], HEAD_AXES.get(name), max(BOUNDS[x.dtype], BOUNDS[got.dtype])
        assert (got.shape, got.dtype) == (inputs[name].shape, inputs[name].dtype)
        assert (share := worst_share(got, want, for_elements[name])) <= 1, (
            f"d{name}: {share:.2f} times an element's bound"
        )
        if not is_ordinary:
            continue
        # Below its smallest normal number, float16 cannot hold even the exact answer to the bound.
        size = np.maximum(abs(want), np.finfo(FLOAT16).tiny * (got.dtype == FLOAT16) * (want != 0))
        if axis is None:
            bound, error = bounds.parameter_gradients, worst_error(got, want, None, size)
            # A sum of random terms may be near 0 by chance, and a vector of a few heads has nothing else.
            if (
                error > bound
                and is_random
                and (norm := np.linalg.norm(size)) < (typical := typical_norm(name, inputs, options)) / 2
            ):
                error *= norm / typical
        else:  # padding, and a dt that is clipped, give exact zeros, which do not count among a head's elements
            heads = np.count_nonzero(want, tuple(set(range(want.ndim)) - {axis})) >= 64
            got, want, size = (array.compress(heads, axis) for array in (got, want, size))
            bound, error = bounds.gradients, worst_error(got, want, axis, size)
        assert error <= bound, f"d{name}: L2 error {error:.2e}"
