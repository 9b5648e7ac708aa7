"""The convolution against the reference. Its gradients go by the CPU's float64, which goes by differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssdnumba import ArgumentError, conv1d, conv1d_backward, conv1d_step, reference
from ssdnumba.dtypes import BFLOAT16, FLOAT32, FLOAT64, GPU_FLOATS
from tests.harness import (
    STYLES,
    assert_is_the_derivative,
    assert_rounded_once,
    assert_same_bits,
    both_devices,
    in_float64,
    run,
)


def sample(seqlen, channels=24, batch=1, width=4, dtype=BFLOAT16, nseqs=None, length=None, seed=0):
    random = np.random.default_rng(seed)
    shapes = {"x": (batch, seqlen, channels), "weight": (channels, width), "bias": (channels,)}
    shapes |= {} if nseqs is None else {"initial_state": (nseqs, channels, length or width - 1)}
    return {name: random.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


@st.composite
def calls(draw):
    lengths = draw(st.none() | st.lists(st.sampled_from([0, 1, 2, 3, 15, 16, 17, 70]), min_size=1, max_size=5))
    seqlen = draw(st.integers(0, 150)) if lengths is None else sum(lengths) + draw(st.sampled_from([0, 0, 19]))
    batch, width = draw(st.integers(1, 3)) if lengths is None else 1, draw(st.integers(2, 4))
    nseqs = draw(st.sampled_from([None, batch if lengths is None else len(lengths)]))
    channels, dtype = draw(st.sampled_from([1, 7, 8, 40, 264])), draw(st.sampled_from(list(GPU_FLOATS)))
    inputs = sample(
        seqlen, channels, batch, width, dtype, nseqs, width + draw(st.integers(-1, 3)), draw(st.integers(0, 99))
    )
    inputs["weight"] = inputs["weight"].astype(draw(st.sampled_from([dtype, FLOAT32])))
    if draw(st.booleans()):
        del inputs["bias"]
    if lengths is not None:
        inputs["cu_seqlens"] = np.cumsum([0, *lengths])
    styles = {name: draw(st.sampled_from(["dense", "sliced"]) | st.sampled_from(STYLES)) for name in (*inputs, "dy")}
    return inputs, styles, draw(st.sampled_from([None, "silu"]))


def cotangents(y, final, dtype):
    random = np.random.default_rng(2)
    return {
        name: random.standard_normal(like.shape).astype(dtype) for name, like in (("dy", y), ("dfinal_state", final))
    }


@both_devices
@given(calls())
def test_the_forward_rounds_once(backend, call):
    inputs, styles, activation = call
    y, final = run(conv1d, backend, inputs, styles, activation=activation)
    want_y, want_final = reference.conv1d(**inputs, activation=activation)
    assert_rounded_once(y, want_y)
    np.testing.assert_array_equal(final.astype(FLOAT64), want_final)


@given(calls())
def test_the_gradients_in_float64_are_the_derivative(call):
    inputs, activation = in_float64(call[0]), call[2]
    weights = cotangents(*reference.conv1d(**inputs), FLOAT64)
    gradients = conv1d_backward(**inputs, **weights, activation=activation)
    assert_is_the_derivative(gradients, reference.conv1d, inputs, weights.values(), activation=activation)


@both_devices
@given(calls(), st.booleans())
def test_the_backward_rounds_once_and_repeats_its_bits(backend, call, through_the_state):
    inputs, styles, activation = call
    inputs = inputs | cotangents(*reference.conv1d(**inputs), inputs["x"].dtype)
    if not through_the_state:
        del inputs["dfinal_state"]
    found, again = (run(conv1d_backward, backend, inputs, styles, activation=activation) for _ in range(2))
    for got, same, want in zip(found, again, conv1d_backward(**in_float64(inputs), activation=activation), strict=True):
        assert (got is None) == (want is None)
        if got is not None:
            assert_rounded_once(got, want, abs(want).max(initial=8))
            assert_same_bits(got, same)


@both_devices
@pytest.mark.parametrize("width", [2, 3, 4])
@pytest.mark.parametrize("extra", [-1, 0, 3])
def test_short_pieces_and_steps_are_one_call(backend, width, extra):
    inputs = sample(12, batch=2, width=width, nseqs=2, length=width + extra)
    x, state = inputs.pop("x"), inputs.pop("initial_state")
    want, history, pieces = reference.conv1d(x, **inputs, initial_state=state, activation="silu")[0], state.copy(), []
    styles = dict.fromkeys(("initial_state", "state"), "time-fastest")
    for index, piece in enumerate(np.split(x, [1, 2, 4, 5, 6, 8], 1)):
        if piece.shape[1] == 1 and index % 2:
            y = run(conv1d_step, backend, inputs | {"x": piece[:, 0], "state": state}, styles, activation="silu")[
                :, None
            ]
        else:
            states = {"x": piece, "initial_state": state, "final_state": state}
            y = run(conv1d, backend, inputs | states, styles, activation="silu")[0]
        pieces.append(y)
        history = np.concatenate([history, piece.transpose(0, 2, 1)], 2)
        assert_same_bits(state, history[..., -state.shape[2] :].copy())
    assert_rounded_once(np.concatenate(pieces, 1), want)


@both_devices
def test_pools_with_a_recycled_row_and_padding(backend):
    inputs = sample(25, nseqs=5) | {"cu_seqlens": np.array([0, 1, 21, 25])}
    pool = inputs["final_state"] = inputs["initial_state"]
    pool[3], inputs["x"][:, 21:] = np.nan, np.nan
    before = pool.copy()
    rows = {"state_indices": np.array([3, 0, -1]), "initial_state_indices": np.array([-1, 0, -1])}
    y, _ = run(conv1d, backend, inputs | rows, {"initial_state": "sliced"})
    starts = np.stack([np.zeros_like(before[0]), before[0]])
    want, final = reference.conv1d(
        inputs["x"], inputs["weight"], inputs["bias"], initial_state=starts, cu_seqlens=[0, 1, 21]
    )
    assert_rounded_once(y, want)
    before[[3, 0]] = final
    assert_same_bits(pool, before)


@both_devices
def test_a_step_skips_padding(backend):
    inputs = sample(1, channels=300, batch=3, nseqs=4)
    x, pool = inputs.pop("x"), inputs.pop("initial_state")
    want, final = reference.conv1d(x, **inputs, initial_state=pool[[2, 1, 0]])
    expected, want[1], x[1] = pool.copy(), 0, np.nan
    expected[[2, 0]] = final[[0, 2]]
    y = run(conv1d_step, backend, inputs | {"x": x[:, 0], "state": pool, "state_indices": np.array([2, -1, 0])})
    assert_rounded_once(y, want[:, 0])
    assert_same_bits(pool, expected)


@both_devices
def test_nan_reaches_no_other_sequence(backend):
    inputs = sample(40) | {"cu_seqlens": np.array([0, 17, 18, 40])}
    inputs["x"][:, 17] = np.nan
    y, dx = (
        run(conv1d, backend, inputs)[0],
        run(conv1d_backward, backend, inputs | {"dy": inputs["x"]}, activation="silu").x,
    )
    for result in (y, dx):
        assert np.flatnonzero(np.isnan(result.astype(FLOAT32)).any((0, 2))).tolist() == [17]


@both_devices
@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"weight": (24, 5)}, {}, "width"),
        ({"bias": (23,)}, {}, "bias"),
        ({"initial_state": (1, 24, 2)}, {}, "initial_state"),
        ({"final_state": (1, 24, 2)}, {}, "final_state"),
        ({}, {"activation": "relu"}, "activation"),
    ],
)
def test_an_error_names_the_argument_and_nothing_is_written(backend, change, options, message):
    inputs = sample(5) | {name: np.ones(shape, BFLOAT16) for name, shape in (change | {"out": (1, 5, 24)}).items()}
    with pytest.raises(ArgumentError, match=message):
        run(conv1d, backend, inputs, **options)
