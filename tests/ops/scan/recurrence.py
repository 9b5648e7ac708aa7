"""The plain recurrence in torch: its gradients by float64 autograd, and what rounding as a GPU does would cost."""

import math
from itertools import pairwise

import numpy as np
import torch

from ssdnumba.accuracy import unit_roundoff
from ssdnumba.dtypes import FLOAT32
from ssdnumba.ops.scan.spec import GradientsWithDecay
from tests.criterion import noisy_runs

TF32_PAIR = 48  # what a product of float32 operands costs a term, in float32's roundings


def rounding_between_states(first, decay, rounded):
    """Zero, to add to the last state. It rounds `first` and that state's gradient where they meet, in `decay`'s."""
    first, change = first.detach(), (decay - decay.detach())[..., None, None]
    return rounded(rounded(first) * change) - first * change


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
    log_decay=0,
    seq_idx=None,
    rounded=lambda values: values,
):
    """`rounded` gets the values that a GPU rounds: the weighted x, the state as it is saved and read, and y."""
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (torch.logaddexp(dt, dt.new_zeros(())) if dt_softplus else dt).clamp(*dt_limit)
    B, C = (tensor.repeat_interleave(x.shape[2] // tensor.shape[2], 2) for tensor in (B, C))
    spans = [(0, x.shape[1])] if cu_seqlens is None else list(pairwise(map(int, cu_seqlens)))
    decay = (dt * A + log_decay).exp()
    if seq_idx is not None:
        decay = decay * (seq_idx.diff(prepend=seq_idx[:, :1]).eq(0) & (seq_idx >= 0))[..., None]
        x = x * (seq_idx >= 0)[..., None, None]
    tokens = list(zip(*(tensor.unbind(1) for tensor in (rounded(dt[..., None] * x), decay, B, C)), strict=True))
    outputs, states = [x[:, :0]], [x.new_zeros(0, *x.shape[2:], B.shape[3])]
    starts = [initial_state] if cu_seqlens is None or initial_state is None else initial_state.split(1)
    for index, (start, stop) in enumerate(spans):
        state = first = x.new_zeros(len(x), *x.shape[2:], B.shape[3]) if initial_state is None else starts[index]
        for weighted, factor, b, c in tokens[start:stop]:
            state = state * factor[..., None, None] + rounded(weighted[..., None] * b[..., None, :])
            outputs.append((rounded(state) @ c[..., None])[..., 0][:, None])
        states.append(state + rounding_between_states(first, decay[:, start:stop].prod(1), rounded))
    y = torch.cat(outputs, 1)
    end = y.shape[1]
    y = rounded(y if D is None else y + D.reshape(len(D), -1) * x[:, :end])
    y = y if z is None else y * torch.nn.functional.silu(z[:, :end])
    return torch.cat([y, torch.zeros_like(x[:, end:])], 1), torch.cat(states)


def _tensors_of(inputs):
    return {name: torch.from_numpy(np.array(array, float)) for name, array in inputs.items()}


def expected_results(inputs, **options):
    return dict(zip(("y", "final state"), map(np.asarray, plain_scan(**_tensors_of(inputs), **options)), strict=True))


def expected_gradients(inputs, **options):
    tensors = _tensors_of(inputs)
    dy, dfinal_state = tensors.pop("dy"), tensors.pop("dfinal_state", torch.zeros(()))
    leaves = {name: tensors[name].requires_grad_() for name in GradientsWithDecay._fields if name in tensors}
    y, state = plain_scan(**tensors, **options)
    loss = (y * dy).sum() + (state * dfinal_state).sum() + sum(leaf.flatten()[:0].sum() for leaf in leaves.values())
    return dict(zip(leaves, (found.numpy() for found in torch.autograd.grad(loss, list(leaves.values()))), strict=True))


class _Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, noise):
        ctx.noise = noise
        return values * torch.from_numpy(noise(values.shape))

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.from_numpy(ctx.noise(gradient.shape)), None


def noisy_scans(expected, inputs, options):
    """`expected` is one of the two functions above."""
    dtype = inputs["x"].dtype
    return noisy_runs(
        lambda noise: expected(inputs, **options, rounded=lambda values: _Noisy.apply(values, noise)),
        unit_roundoff(dtype) * (TF32_PAIR if dtype == FLOAT32 else 1),
    )
