"""Gradients by float64 autograd through the plain recurrence, and the contract's bounds on ours."""

import math
from itertools import pairwise

import numpy as np
import torch

from ssdnumba.accuracy import BOUNDS, worst_error
from ssdnumba.dtypes import FLOAT16
from ssdnumba.problem import DIFFERENTIABLE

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
):
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (torch.logaddexp(dt, dt.new_zeros(())) if dt_softplus else dt).clamp(*dt_limit)
    B, C = (tensor.repeat_interleave(x.shape[2] // tensor.shape[2], 2) for tensor in (B, C))
    spans = [(0, x.shape[1])] if cu_seqlens is None else list(pairwise(map(int, cu_seqlens)))
    tokens = list(zip(*(tensor.unbind(1) for tensor in (x, dt, B, C)), strict=True))
    outputs, states = [x[:, :0]], [x.new_zeros(0, *x.shape[2:], B.shape[3])]
    for index, (start, stop) in enumerate(spans):
        rows = slice(None) if cu_seqlens is None else slice(index, index + 1)
        state = x.new_zeros(len(x), *x.shape[2:], B.shape[3]) if initial_state is None else initial_state[rows]
        for u, step, b, c in tokens[start:stop]:
            state = state * (step * A).exp()[..., None, None] + (step[..., None] * u)[..., None] * b[..., None, :]
            outputs.append((state @ c[..., None])[..., 0][:, None])
        states.append(state)
    y = torch.cat(outputs, 1)
    end = y.shape[1]
    y = y if D is None else y + D.reshape(len(D), -1) * x[:, :end]
    y = y if z is None else y * torch.nn.functional.silu(z[:, :end])
    return torch.cat([y, torch.zeros_like(x[:, end:])], 1), torch.cat(states)


def expected_gradients(inputs, **options):
    tensors = {name: torch.from_numpy(array.astype(float)) for name, array in inputs.items()}
    dy, dfinal_state = tensors.pop("dy"), tensors.pop("dfinal_state", torch.zeros(()))
    leaves = {name: tensors[name].requires_grad_() for name in DIFFERENTIABLE if name in tensors}
    y, state = plain_scan(**tensors, **options)
    loss = (y * dy).sum() + (state * dfinal_state).sum() + sum(leaf.flatten()[:0].sum() for leaf in leaves.values())
    return dict(zip(leaves, (found.numpy() for found in torch.autograd.grad(loss, list(leaves.values()))), strict=True))


def absolute_gradients(inputs, **options):
    """The same with nothing that can cancel."""
    signed = ("x", "B", "C", "D", "z", "initial_state", "dy", "dfinal_state")
    positive = {name: abs(array) if name in signed else array for name, array in inputs.items()}
    return {name: abs(gradient) for name, gradient in expected_gradients(positive, **options).items()}


def with_output_gradients(inputs, seed=5, on_state=True):
    random, x = np.random.default_rng(seed), inputs["x"]
    nseqs = len(inputs["cu_seqlens"]) - 1 if "cu_seqlens" in inputs else len(x)
    state = {"dfinal_state": random.standard_normal((nseqs, *x.shape[2:], inputs["B"].shape[3]), np.float32)}
    return inputs | {"dy": random.standard_normal(x.shape).astype(x.dtype)} | (state if on_state else {})


def few_terms(gradient, head_axis, is_random):
    """For each head. Padding, and a dt that is clipped, give exact zeros, which do not count among its elements."""
    if head_axis is None:
        return is_random
    return np.count_nonzero(gradient, tuple(set(range(gradient.ndim)) - {head_axis}), keepdims=True) < 64


def assert_gradients_match(gradients, inputs, is_random=False, **options):
    """A gradient is held to the bound of x's dtype, or of its own if that is coarser."""
    expected, x, scales = expected_gradients(inputs, **options), inputs["x"], None
    is_narrow = min(x.shape[3], inputs["B"].shape[3]) < 8
    for name, got in gradients._asdict().items():
        if name not in inputs:
            assert got is None
            continue
        assert (got.shape, got.dtype) == (inputs[name].shape, inputs[name].dtype)
        axis = HEAD_AXES.get(name)
        bounds = max(BOUNDS[x.dtype], BOUNDS[got.dtype])
        bound = bounds.parameter_gradients if axis is None else bounds.gradients
        # Below its smallest normal number, float16 cannot hold even the exact answer to the bound.
        size = np.maximum(abs(expected[name]), np.finfo(FLOAT16).tiny * (got.dtype == FLOAT16) * (expected[name] != 0))
        error = worst_error(got, expected[name], axis, size)
        if not error <= bound and np.any(may_cancel := is_narrow | few_terms(expected[name], axis, is_random)):
            scales = scales or absolute_gradients(inputs, **options)
            error = worst_error(got, expected[name], axis, np.where(may_cancel, np.maximum(scales[name], size), size))
        assert error <= bound, f"gradient of {name}: relative error {error:.2e}"
