"""The norm against the reference. Its gradients go by the CPU's float64, which goes by differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssdnumba import ArgumentError, reference, rmsnorm, rmsnorm_backward
from ssdnumba.dtypes import BFLOAT16, FLOAT16, FLOAT32, GPU_FLOATS
from tests.harness import (
    STYLES,
    assert_is_the_derivative,
    assert_rounded_once,
    assert_same_bits,
    both_devices,
    in_float64,
    run,
)


def sample(shape, dtype=BFLOAT16, names=("x", "z", "dy", "weight"), seed=0):
    random = np.random.default_rng(seed)
    return {n: random.standard_normal(shape[-1:] if n in ("weight", "bias") else shape).astype(dtype) for n in names}


def without_dy(inputs):
    return {name: array for name, array in inputs.items() if name != "dy"}


@st.composite
def calls(draw):
    size, groups = draw(st.sampled_from([1, 7, 24, 64, 520, 1024])), draw(st.integers(1, 3))
    leading = draw(st.lists(st.sampled_from([2, 1, 3, 5, 0]), max_size=3))
    names = "x", "dy", "weight", *draw(st.lists(st.sampled_from(["z", "bias"]), unique=True))
    dtype = draw(st.sampled_from(list(GPU_FLOATS)))
    inputs = sample((*leading, size * groups), dtype, names, draw(st.integers(0, 99)))
    inputs["weight"] = inputs["weight"].astype(draw(st.sampled_from([dtype, FLOAT32])))
    styles = {name: draw(st.sampled_from(["dense", "sliced"]) | st.sampled_from(STYLES)) for name in names}
    options = {"group_size": draw(st.sampled_from([None, size])), "norm_before_gate": draw(st.booleans()), "eps": 0.05}
    return inputs, styles, options


def check(backend, inputs, styles=None, scale_of=lambda want: abs(want).max(initial=8), **options):
    want = reference.rmsnorm(**without_dy(inputs), **options)
    assert_rounded_once(run(rmsnorm, backend, without_dy(inputs), styles, **options), want, scale_of(want))
    found, again = (run(rmsnorm_backward, backend, inputs, styles, **options) for _ in range(2))
    for got, same, want in zip(found, again, rmsnorm_backward(**in_float64(inputs), **options), strict=True):
        assert (got is None) == (want is None)
        if got is not None:
            assert_rounded_once(got, want, scale_of(want))
            assert_same_bits(got, same)


@both_devices
@given(calls())
def test_both_directions_round_once_and_repeat_their_bits(backend, call):
    inputs, styles, options = call
    check(backend, inputs, styles, **options)


@given(calls())
def test_the_gradients_in_float64_are_the_derivative(call):
    inputs, options = in_float64(call[0]), call[2]
    gradients = rmsnorm_backward(**inputs, **options)
    assert_is_the_derivative(gradients, reference.rmsnorm, without_dy(inputs), [inputs["dy"]], **options)


@both_devices
@pytest.mark.parametrize(("rows", "size"), [(5, 24), (5, 16384), (3000, 64)])
@pytest.mark.parametrize("norm_before_gate", [False, True])
def test_each_group_is_on_its_own(backend, rows, size, norm_before_gate):
    def of_each_group(want):
        return abs(want).reshape(-1, 8, size).max((0, 2)).repeat(size)

    inputs = sample((rows, 8 * size))
    inputs["x"] = (inputs["x"] * np.geomspace(0.03, 30, 8).repeat(size)).astype(BFLOAT16)
    check(backend, inputs, scale_of=of_each_group, group_size=size, norm_before_gate=norm_before_gate)


@both_devices
def test_zeros_and_squares_past_float16(backend):
    inputs = sample((3, 256), FLOAT16)
    inputs["x"] *= np.array([[0], [1], [10000]], FLOAT16)
    check(backend, inputs, scale_of=lambda want: abs(want).max(-1, keepdims=True))


@both_devices
@pytest.mark.parametrize(
    ("change", "options", "message"),
    [({"z": (3, 8)}, {}, "z"), ({}, {"group_size": 5}, "group_size"), ({}, {"eps": -1.0}, "eps")],
)
def test_an_error_names_the_argument_and_nothing_is_written(backend, change, options, message):
    changed = {name: np.ones(shape, BFLOAT16) for name, shape in (change | {"out": (3, 24)}).items()}
    with pytest.raises(ArgumentError, match=message):
        run(rmsnorm, backend, without_dy(sample((3, 24))) | changed, **options)
