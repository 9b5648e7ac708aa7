"""The NumPy that the CPU paths share."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssdnumba.dtypes import FLOAT64

Array = NDArray[Any]
Arrays = dict[str, Array]


def sigmoid(values: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-values)))


def silu_slope(values: Array) -> Array:
    opening = sigmoid(values)
    return np.asarray(opening * (1 + values * (1 - opening)))


def skip_and_gate(arrays: Arrays, index: Any, y: Array, x: Array) -> Array:
    """A step's y, with any D and z."""
    if "D" in arrays:
        y += arrays["D"].astype(y.dtype).reshape(len(arrays["D"]), -1) * x
    if "z" in arrays:
        z = arrays["z"][index].astype(y.dtype)
        y *= z * sigmoid(z)
    return y


def activate_dt(dt: Array, bias: Array | None, softplus: bool, limits: tuple[float, float]) -> tuple[Array, Array]:
    """dt before and after the clip, in float64."""
    raw = dt.astype(FLOAT64) + (0 if bias is None else bias.astype(FLOAT64))
    soft = np.logaddexp(0, raw) if softplus else raw
    return soft, np.clip(soft, *limits)


def sequence_places(arrays: Arrays) -> list[tuple[int, slice]]:
    """Each sequence's row of the batch, and its tokens there."""
    if "cu_seqlens" in arrays:
        return [(0, slice(*bounds)) for bounds in pairwise(arrays["cu_seqlens"].tolist())]
    return [(row, slice(None)) for row in range(len(arrays["x"]))]


def accepted_counts(accepted: Array | None, pending: Array, rows: Array) -> Array:
    """Of the `pending` tokens of these rows. A row that has none, such as a new request's, ignores the count."""
    counts = np.zeros(len(rows), pending.dtype)
    counts[rows >= 0] = pending[rows[rows >= 0]]
    return counts if accepted is None else np.asarray(np.minimum(accepted, counts))
