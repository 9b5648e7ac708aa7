"""The pointwise functions of the scan, accurate to float32 over their whole range."""

import math

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device
from ssdnumba.dsl.ptx.arithmetic import at_least, at_most, exp2, fabs, reciprocal
from ssdnumba.dsl.tiles.tensor import DtParams

LOG2E = math.log2(math.e)
LOG_DECAY_FLOOR = -110.0  # exp of it is 0 in float32 already, and the floor keeps the sums small


@device
def softplus(value: float) -> float:
    """max(v, 0) + log1p(exp(-|v|)). The series log1p(u) = 2 atanh(u / (2 + u)) is accurate for a tiny u too."""
    small = exp2(-fabs(value) * LOG2E)
    ratio = small * reciprocal(2.0 + small)
    series = 2 / 13
    for term in (2 / 11, 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0):
        series = cuda.fma(series, ratio * ratio, term)
    return cuda.fma(ratio, series, at_least(value, 0.0))


@device
def sigmoid(value: float) -> float:
    return reciprocal(1.0 + exp2(value * -LOG2E))


@device
def silu(value: float) -> float:
    return value * sigmoid(value)


@device
def silu_slope(value: float, opening: float) -> float:
    """`opening` is the sigmoid of the value."""
    return opening * (1.0 + value * (1.0 - opening))


@device
def through_gate(dy: float, z: float, ungated: float) -> tuple[float, float]:
    """The gradients of `ungated` and of z, for y = ungated silu(z)."""
    opening = sigmoid(z)
    return dy * z * opening, dy * silu_slope(z, opening) * ungated


@device
def rate_from_log(A_log: float) -> float:
    return -exp2(A_log * LOG2E)


@device
def activate_dt(dt_params: DtParams, biased: float) -> float:
    soft = softplus(biased)  # before the choice, so that it is a select and several tokens overlap
    return at_most(at_least(soft if dt_params.softplus else biased, dt_params.lower), dt_params.upper)
