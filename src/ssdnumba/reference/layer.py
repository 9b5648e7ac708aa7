"""The convolution, the norm, and the mixer that has the scan between them."""

import math

import numpy as np
from numpy.typing import ArrayLike

from ssdnumba.reference.scan import Array, documents_of, float64_of, sequences_of, silu, ssd


def conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    initial_state: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    seq_idx: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Takes the inputs of `ssdnumba.conv1d` and returns `(y, final_state)`."""
    x, weight = float64_of(x), float64_of(weight)
    (batch, seqlen, channels), kept = x.shape, weight.shape[1] - 1
    sequences = sequences_of(batch, seqlen, cu_seqlens)
    states = (
        np.zeros((len(sequences), channels, kept)) if initial_state is None else float64_of(initial_state)[..., -kept:]
    )
    y, (forgets, is_padding) = np.zeros(x.shape), documents_of(batch, seqlen, seq_idx)
    for state, (row, start, stop) in zip(states, sequences, strict=True):
        for t in range(start, stop):
            if forgets[row, t]:
                state[...] = 0
            if is_padding[row, t]:
                continue
            window = np.column_stack([state, x[row, t]])
            total = (window * weight).sum(1) + (0 if bias is None else float64_of(bias))
            y[row, t], state[...] = total if activation is None else silu(total), window[:, 1:]
    return y if mask is None else y * float64_of(mask)[..., None], states


def rmsnorm(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    z: ArrayLike | None = None,
    eps: float = 1e-5,
    group_size: int | None = None,
    norm_before_gate: bool = False,
) -> Array:
    """Takes the inputs of `ssdnumba.rmsnorm`."""
    x, gate = float64_of(x), 1 if z is None else silu(float64_of(z))
    groups = (x if norm_before_gate else x * gate).reshape(-1, group_size or x.shape[-1])
    normed = (groups / np.sqrt(np.square(groups).mean(1, keepdims=True) + eps)).reshape(x.shape)
    y: Array = normed * float64_of(weight) + (0 if bias is None else float64_of(bias))
    return y * gate if norm_before_gate else y


def add_rmsnorm(
    x: ArrayLike, residual: ArrayLike | None, weight: ArrayLike, bias: ArrayLike | None = None, *, eps: float = 1e-5
) -> tuple[Array, Array]:
    """Takes the inputs of `ssdnumba.add_rmsnorm` and returns `(y, total)`."""
    total = float64_of(x) + (0 if residual is None else float64_of(residual))
    return rmsnorm(total, weight, bias, eps=eps), total


def mixer(
    zxbcdt: ArrayLike,
    conv_weight: ArrayLike,
    conv_bias: ArrayLike | None,
    A: ArrayLike,
    *,
    headdim: int,
    ngroups: int = 1,
    D: ArrayLike | None = None,
    dt_bias: ArrayLike | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    activation: str | None = "silu",
    norm_weight: ArrayLike | None = None,
    eps: float = 1e-5,
    group_size: int | None = None,
    norm_before_gate: bool = False,
    initial_conv_state: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    seq_idx: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    A_is_log: bool = False,
) -> tuple[Array, Array, Array]:
    """Takes the inputs of `ssdnumba.mixer` and returns `(y, final_conv_state, final_state)`."""
    A = -np.exp(float64_of(A)) if A_is_log else float64_of(A)
    nheads, conv_weight = len(A), float64_of(conv_weight).reshape(-1, np.shape(conv_weight)[-1])
    z, xBC, dt = np.split(float64_of(zxbcdt), [nheads * headdim, -nheads], -1)
    xBC, conv_state = conv1d(
        xBC, conv_weight, conv_bias, activation=activation, initial_state=initial_conv_state, cu_seqlens=cu_seqlens,
        seq_idx=seq_idx, mask=mask,
    )  # fmt: skip
    x, BC = np.split(xBC, [nheads * headdim], -1)
    B, C = (part.reshape(*z.shape[:2], ngroups, part.shape[2] // ngroups) for part in np.split(BC, 2, -1))
    y, state = ssd(
        x.reshape(*z.shape[:2], nheads, headdim), dt, A, B, C, D=D, dt_bias=dt_bias, dt_softplus=True,
        dt_limit=dt_limit, initial_state=initial_state, cu_seqlens=cu_seqlens, seq_idx=seq_idx,
    )  # fmt: skip
    y, size = y.reshape(z.shape), group_size or nheads * headdim // ngroups
    y = (
        y * silu(z)
        if norm_weight is None
        else rmsnorm(y, norm_weight, z=z, eps=eps, group_size=size, norm_before_gate=norm_before_gate)
    )
    if cu_seqlens is not None:
        y[:, int(float64_of(cu_seqlens)[-1]) :] = 0
    if seq_idx is not None:
        y[float64_of(seq_idx) < 0] = 0
    return y, conv_state, state
