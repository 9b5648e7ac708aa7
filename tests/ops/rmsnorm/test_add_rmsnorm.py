"""The residual norm against the reference. Its gradients go by the CPU's float64, which goes by differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssdnumba import ArgumentError, ArgumentTypeError, add_rmsnorm, add_rmsnorm_backward, reference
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
from tests.ops.rmsnorm.test_rmsnorm import sample

FORWARD = "x", "residual", "weight", "bias"


@st.composite
def calls(draw):
    shape = *draw(st.lists(st.sampled_from([2, 1, 3, 5, 0]), max_size=3)), draw(st.sampled_from([1, 7, 24, 520, 1024]))
    names = "x", "dy", "weight", *draw(st.lists(st.sampled_from(["residual", "dtotal", "bias"]), unique=True))
    narrow = draw(st.sampled_from(list(GPU_FLOATS)))
    dtypes = st.sampled_from([narrow, FLOAT32] if draw(st.integers(0, 5)) else list(GPU_FLOATS))
    inputs = {
        name: array.astype(draw(dtypes))
        for name, array in sample(shape, FLOAT32, names, draw(st.integers(0, 99))).items()
    }
    is_tidy = draw(st.booleans())
    styles = {name: draw(st.sampled_from(["dense", "sliced"] if is_tidy else STYLES)) for name in (*names, "total")}
    return inputs, styles, {name: draw(st.none() | dtypes) for name in ("total_dtype", "out_dtype")}


def of_forward(inputs):
    return {name: inputs[name] for name in FORWARD if name in inputs}


def check(backend, inputs, styles=None, total_dtype=None, out_dtype=None):
    given, absent = of_forward(inputs), {} if "residual" in inputs else {"residual": None}
    y, total = run(
        add_rmsnorm, backend, given, styles, **absent, eps=0.05, total_dtype=total_dtype, out_dtype=out_dtype
    )
    assert (y.dtype, total.dtype) == (
        out_dtype or inputs["x"].dtype,
        total_dtype or inputs.get("residual", inputs["x"]).dtype,
    )
    for got, want in zip((y, total), reference.add_rmsnorm(**given, **absent, eps=0.05), strict=True):
        assert_rounded_once(got, want, abs(want).max(initial=8))

    taken = {name: array for name, array in inputs.items() if name not in ("x", "residual")} | {"total": total}
    dtypes = {f"{name}_dtype": inputs[name].dtype for name in ("x", "residual") if name in inputs}
    found, again = (run(add_rmsnorm_backward, backend, taken, styles, eps=0.05, **dtypes) for _ in range(2))
    exact = add_rmsnorm_backward(**in_float64(taken), eps=0.05, **dict.fromkeys(dtypes, "float64"))
    for name, got, same, want in zip(FORWARD, found, again, exact, strict=True):
        assert (got is None) == (name not in inputs)
        if got is not None:
            assert got.dtype == inputs[name].dtype
            assert_rounded_once(got, want, abs(want).max(initial=8))
            assert_same_bits(got, same)


@both_devices
@given(calls())
def test_both_directions_round_once_and_repeat_their_bits(backend, call):
    check(backend, call[0], call[1], **call[2])


@given(calls())
def test_the_gradients_in_float64_are_the_derivative(call):
    inputs = in_float64(call[0])
    given, absent = of_forward(inputs), {} if "residual" in inputs else {"residual": None}
    gradients = add_rmsnorm_backward(
        inputs["dy"], add_rmsnorm(**given, **absent)[1], inputs["weight"], inputs.get("bias"),
        dtotal=inputs.get("dtotal"), residual_dtype=None if absent else "float64",
    )  # fmt: skip
    assert_is_the_derivative(gradients, reference.add_rmsnorm, given, [inputs["dy"], inputs.get("dtotal", 0)], **absent)


@both_devices
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=str)
@pytest.mark.parametrize(("rows", "channels"), [(3, 4096), (3, 8192), (2, 20000), (3000, 64)])
def test_a_float32_residual_300_times_x(backend, dtype, rows, channels):
    inputs = sample((rows, channels), dtype, ("x", "dy", "weight"))
    wide = sample((rows, channels), FLOAT32, ("residual", "dtotal"), seed=1)
    check(backend, inputs | {"residual": 300 * wide["residual"], "dtotal": wide["dtotal"] / 300})


@both_devices
@pytest.mark.parametrize("channels", [64, 20000])
def test_y_into_x_and_the_total_into_the_residual(backend, channels):
    inputs = sample((5, channels), BFLOAT16, ("x", "residual", "weight"))
    inputs["residual"] = inputs["residual"].astype(FLOAT32)
    y, total = run(add_rmsnorm, backend, inputs)
    run(add_rmsnorm, backend, inputs | {"out": inputs["x"], "total": inputs["residual"]})
    assert_same_bits(inputs["x"], y)
    assert_same_bits(inputs["residual"], total)


@both_devices
@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        ({"residual": (3, 8)}, {}, ArgumentError, "residual has shape"),
        ({}, {"total_dtype": "int32"}, ArgumentTypeError, "total_dtype is 'int32'"),
        ({}, {"out_dtype": "float32"}, ArgumentTypeError, "out has dtype bfloat16; out_dtype, float32, is needed"),
    ],
)
def test_an_error_names_the_argument_and_nothing_is_written(backend, change, options, error, message):
    changed = {name: np.ones(shape, BFLOAT16) for name, shape in (change | {"out": (3, 24)}).items()}
    with pytest.raises(error, match=message):
        run(add_rmsnorm, backend, sample((3, 24), names=FORWARD) | changed, **options)


@pytest.mark.gpu
def test_float64_is_refused_on_a_gpu():
    with pytest.raises(ArgumentTypeError, match="total_dtype is float64"):
        run(add_rmsnorm, "portable", sample((3, 24), names=FORWARD), total_dtype=np.float64)
