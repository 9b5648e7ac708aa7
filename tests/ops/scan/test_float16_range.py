"""Both edges of float16's range, for each value that the GPU rounds to it."""

import numpy as np
import pytest

from ssdnumba import reference, ssd
from ssdnumba.dtypes import FLOAT16, FLOAT32
from tests.harness import every_backend, gpu_backends, run

U, SMALLEST_NORMAL, LARGEST = 2.0**-11, 2.0**-14, 65504.0

every_operand = pytest.mark.parametrize("operand", ["score", "weighted x", "state"])


def lone_term(backend, operand, value):
    """Token 0 reaches one later token, with `value` as that operand and all others well inside the range."""
    shrink = 2.0 ** -np.round(np.log2(value) / 2)  # its square brings `value` near 1
    dt, x, B, C, token = {
        "score": (value * shrink**2, shrink, 1 / shrink, 1 / shrink, 1),
        "weighted x": (value * shrink, 1 / shrink, shrink, 1, 64),
        "state": (value * shrink, 1, 1 / shrink, shrink, 64),
    }[operand]
    inputs = {name: np.zeros((1, 65, 1, 8), FLOAT16) for name in "xBC"}
    inputs["x"][0, 0, 0, 0], inputs["B"][0, 0, 0, 0], inputs["C"][0, token, 0, 0] = x, B, C
    inputs |= {"dt": np.full((1, 65, 1), dt, FLOAT32), "A": np.zeros(1, FLOAT32)}
    return float(run(ssd, backend, inputs)[0][0, token, 0, 0]), reference.ssd(**inputs)[0][0, token, 0, 0]


@every_backend
@every_operand
@pytest.mark.parametrize("value", [SMALLEST_NORMAL * (1 + 0.99 * U), LARGEST + 15])
def test_just_inside_the_range_the_bound_holds(backend, operand, value):
    got, want = lone_term(backend, operand, value)
    assert abs(got - want) <= 4 * U * want


@gpu_backends
@every_operand
def test_past_the_upper_edge_y_is_not_finite(backend, operand):
    assert not np.isfinite(lone_term(backend, operand, LARGEST + 17)[0])


@gpu_backends
@every_operand
def test_past_the_lower_edge_the_operand_is_off_by_half_a_subnormal_step(backend, operand):
    value = 2.0**-24 * 32.49
    got, want = lone_term(backend, operand, value)
    assert 4 * U < abs(got - want) / want <= 2.0**-25 / value + 4 * U
