"""Mamba-3's recurrence in float64, one token at a time."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ssdnumba.reference.scan import Array, float64_of, sequences_of, silu


def _rotated(values: Array, angles: Array) -> Array:
    """Each pair of channels as a complex number."""
    pairs = np.ascontiguousarray(values[:, : 2 * angles.shape[1]]).view(np.complex128)
    return np.concatenate([(pairs * np.exp(1j * angles)).view(np.float64), values[:, 2 * angles.shape[1] :]], 1)


def mamba3(
    x: ArrayLike,
    dt: ArrayLike,
    log_decay: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    trap: ArrayLike,
    angles: ArrayLike,
    *,
    B_bias: ArrayLike | None = None,
    C_bias: ArrayLike | None = None,
    D: ArrayLike | None = None,
    z: ArrayLike | None = None,
    initial_state: Sequence[ArrayLike] | None = None,
    cu_seqlens: ArrayLike | None = None,
) -> tuple[Array, tuple[Array, ...]]:
    """Takes the inputs of `ssdnumba.mamba3` and returns `(y, (angle, ssm, B, x))`."""
    x, dt, log_decay, B, C, trap, angles = map(float64_of, (x, dt, log_decay, B, C, trap, angles))
    B_bias, C_bias, skip = (np.zeros(1) if each is None else float64_of(each) for each in (B_bias, C_bias, D))
    (batch, seqlen, nheads, headdim), (ngroups, dstate) = x.shape, B.shape[2:]
    sequences = sequences_of(batch, seqlen, cu_seqlens)
    group = np.arange(nheads) // (nheads // ngroups)
    shapes = angles.shape[3:], (headdim, dstate), (dstate,), (headdim,)
    states = [np.zeros((len(sequences), nheads, *shape)) for shape in shapes]
    if initial_state is not None:
        states = list(map(float64_of, initial_state))
    y, mix = np.zeros(x.shape), np.exp(-np.logaddexp(0, -trap))
    gate = np.ones(x.shape) if z is None else silu(float64_of(z))
    for angle, S, last_k, last_x, (row, start, stop) in zip(*states, sequences, strict=True):
        for t in range(start, stop):
            angle += dt[row, t, :, None] * math.pi * np.tanh(angles[row, t])
            q, k = _rotated(C[row, t, group] + C_bias, angle), _rotated(B[row, t, group] + B_bias, angle)
            S += (((1 - mix[row, t]) * dt[row, t])[:, None] * last_x)[:, :, None] * last_k[:, None]
            S *= np.exp(log_decay[row, t])[:, None, None]
            S += ((mix[row, t] * dt[row, t])[:, None] * x[row, t])[:, :, None] * k[:, None]
            last_k[...], last_x[...] = k, x[row, t]
            y[row, t] = (S @ q[:, :, None])[..., 0] + skip.reshape(len(skip), -1) * x[row, t]
        angle %= math.tau
        y[row, start:stop] *= gate[row, start:stop]
    return y, tuple(states)
