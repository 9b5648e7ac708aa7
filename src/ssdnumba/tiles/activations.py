"""The pointwise functions of the scan, accurate to float32 over their whole range."""

import math

from ssdnumba.ptx.arithmetic import at_least, at_most, exp2, fma, reciprocal
from ssdnumba.runtime.language import device
from ssdnumba.tiles.tensor import Steps

LOG2E = math.log2(math.e)


@device
def softplus(value: float) -> float:
    """max(v, 0) + log1p(exp(-|v|)). The series log1p(u) = 2 atanh(u / (2 + u)) is accurate for a tiny u too."""
    small = exp2(-abs(value) * LOG2E)
    ratio = small * reciprocal(2.0 + small)
    series = 2 / 13
    for term in (2 / 11, 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2.0):
        series = fma(series, ratio * ratio, term)
    return fma(ratio, series, at_least(value, 0.0))


@device
def sigmoid(value: float) -> float:
    return reciprocal(1.0 + exp2(value * -LOG2E))


@device
def silu(value: float) -> float:
    return value * sigmoid(value)


@device
def step_size(steps: Steps, biased: float) -> float:
    soft = softplus(biased)  # before the choice, so that it is a select and several tokens overlap
    return at_most(at_least(soft if steps.softplus else biased, steps.lower), steps.upper)
