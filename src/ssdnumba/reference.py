"""The recurrence in float64, one token at a time. Everything else is tested against it."""

import math
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]


def _float64(tensor: Any) -> Array:
    if hasattr(tensor, "detach"):  # NumPy cannot read torch's bfloat16
        tensor = tensor.detach().cpu().double()
    return np.asarray(tensor).astype(np.float64)


def ssd(
    x: ArrayLike,
    dt: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    *,
    D: ArrayLike | None = None,
    z: ArrayLike | None = None,
    dt_bias: ArrayLike | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_state: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Takes the inputs of `ssdnumba.ssd` and returns `(y, final_state)`."""
    step = _float64(dt) + (0 if dt_bias is None else _float64(dt_bias))
    step = np.clip(np.logaddexp(0, step) if dt_softplus else step, *dt_limit)
    return _scan(_float64(x), step, step * _float64(A), _float64(B), _float64(C), D, z, initial_state, cu_seqlens)


def _scan(
    x: Array,
    step: Array,
    log_decay: Array,
    B: Array,
    C: Array,
    D: ArrayLike | None,
    z: ArrayLike | None,
    initial_state: ArrayLike | None,
    cu_seqlens: ArrayLike | None,
) -> tuple[Array, Array]:
    batch, seqlen, nheads, headdim = x.shape
    group = np.arange(nheads) // (nheads // B.shape[2])
    skip = np.zeros((nheads, 1)) if D is None else _float64(D).reshape(nheads, -1)
    if cu_seqlens is None:
        sequences = [(row, 0, seqlen) for row in range(batch)]
    else:
        offsets = _float64(cu_seqlens).astype(int)
        sequences = [(0, start, stop) for start, stop in pairwise(offsets)]

    y = np.zeros(x.shape)
    gate = None if z is None else _float64(z)
    states = (
        np.zeros((len(sequences), nheads, headdim, B.shape[3])) if initial_state is None else _float64(initial_state)
    )
    for state, (row, start, stop) in zip(states, sequences, strict=True):
        for t in range(start, stop):
            state *= np.exp(log_decay[row, t])[:, None, None]
            state += (step[row, t, :, None] * x[row, t])[:, :, None] * B[row, t, group, None, :]
            y[row, t] = (state @ C[row, t, group, :, None])[..., 0] + skip * x[row, t]
            if gate is not None:
                y[row, t] *= gate[row, t] * np.exp(-np.logaddexp(0, -gate[row, t]))
    return y, states


def ssd_chunked(
    x: ArrayLike,
    delta: ArrayLike,
    delta_a: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    *,
    D: ArrayLike | None = None,
    z: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Takes the inputs of `ssdnumba.ssd_chunked`."""

    def by_token(tensor: ArrayLike) -> Array:
        *outer, nchunks, chunk = (array := _float64(tensor)).shape
        return np.moveaxis(array.reshape(*outer, nchunks * chunk), -1, 1)

    gate = None if z is None else by_token(z)
    y, state = _scan(
        by_token(x), by_token(delta), by_token(delta_a), by_token(B), by_token(C), D, gate, initial_state, None
    )
    return np.moveaxis(y, 1, -1).reshape(np.shape(x)), state
