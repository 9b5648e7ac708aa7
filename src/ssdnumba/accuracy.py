"""The accuracy contract, against float64 on the same rounded inputs. docs/accuracy.md derives it."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ssdnumba import reference
from ssdnumba.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType, accumulation_dtype
from ssdnumba.numerics import Array

SMALLEST_NORM = 1e-30
ORDINARY_OUTPUTS = 2048  # of a head, from which on the bounds on the L2 error hold
OUTPUT_ROUNDINGS, GRADIENT_ROUNDINGS = 4, 8
DECAY_ROUNDINGS = 2048  # the exponential magnifies the error of its argument up to 87 times
RUNNING_SUM_ERROR = 64 * (64 * 800) * 2.0**-53  # 64 additions of log decays down to -800. Only float64 notices it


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


MIXER_BOUNDS = {  # each over a whole tensor
    BFLOAT16: Bounds(8e-3, 2e-2, 2e-2),
    FLOAT16: Bounds(2e-3, 5e-3, 5e-3),
    FLOAT32: Bounds(5e-5, 1e-3, 1e-3),
    FLOAT64: BOUNDS[FLOAT64],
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


def unit_roundoff(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).eps) / 2


def summing_error(x: DType, terms: int) -> float:
    """What the decays and the sums of a scan over `x` may cost, relative to M. `terms` is its longest sum's."""
    return (DECAY_ROUNDINGS + terms) * unit_roundoff(accumulation_dtype(x)) + RUNNING_SUM_ERROR


def element_bounds(x: DType, result: DType, roundings: int, terms: int, M: Array, U: Array) -> Array:
    """The largest error that each element may have. `U` is M with nothing under 1, and counts underflow."""
    relative = roundings * unit_roundoff(x) if x.itemsize == 2 else summing_error(x, terms)
    if unit_roundoff(result) > unit_roundoff(x):
        relative += unit_roundoff(result)
    if x == FLOAT16:
        return relative * M + roundings * 2.0**-25 * U
    return relative * M + SMALLEST_NORM * U + (2.0**-25 if result == FLOAT16 else 0)


def output_bounds(scan: reference.Scan, x: DType, results: tuple[DType, DType] | None = None) -> tuple[Array, Array]:
    """`element_bounds` of y and of the final state."""
    terms = scan.x.shape[1] + scan.B.shape[3]
    y, state = (
        element_bounds(x, result, OUTPUT_ROUNDINGS, terms, M, U)
        for result, M, U in zip(results or (x, x), scan.absolute().run(), scan.absolute(at_least=1).run(), strict=True)
    )
    return y, state


def worst_share(got: Array, want: Array, bounds: Array) -> float:
    """The largest share of its bound that any element's error takes, or NaN."""
    return float(np.max(abs(got.astype(FLOAT64) - want) / np.maximum(bounds, np.finfo(FLOAT64).tiny), initial=0))
