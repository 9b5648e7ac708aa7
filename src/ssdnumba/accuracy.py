"""The accuracy contract: relative L2 error against float64 on the same rounded inputs."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssdnumba.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

SMALLEST_NORM = 1e-30


class Bounds(NamedTuple):
    outputs: float  # y and the final state, for each head
    gradients: float  # for each head or group
    parameter_gradients: float  # of A, D and dt_bias, each as one vector


BOUNDS = {
    BFLOAT16: Bounds(4e-3, 8e-3, 2e-2),
    FLOAT16: Bounds(1e-3, 2e-3, 5e-3),
    FLOAT32: Bounds(2e-5, 1e-4, 1e-3),
    FLOAT64: Bounds(1e-11, 1e-10, 1e-9),
}


def worst_error(
    got: NDArray[Any], want: NDArray[Any], head_axis: int | None, scale: NDArray[Any] | None = None
) -> float:
    """The largest relative error of any head, or NaN. `scale` stands in for `want` in the divisor."""
    axes = tuple(axis for axis in range(want.ndim) if axis != head_axis)
    error, norm = (
        np.sqrt(np.square(part).sum(axes)) for part in (got.astype(FLOAT64) - want, want if scale is None else scale)
    )
    return float(np.max(error / np.maximum(norm, SMALLEST_NORM), initial=0))
