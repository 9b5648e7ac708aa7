import contextlib

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import ssdnumba
from ssdnumba.accuracy import MIXER_BOUNDS, worst_error
from ssdnumba.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, accumulation_dtype
from tests.harness import STYLES, assert_rounded_once, both_devices, every_backend, forced_schedule
from tests.ops.mamba3 import calls
from tests.ops.mamba3.calls import BY_TOKEN, DFINAL, INITIAL, STATE

half_as_many = settings(max_examples=settings().max_examples // 2)  # each runs autograd through a loop over its tokens


def draw_sizes(draw, backend):
    ngroups = draw(st.sampled_from([1, 2, 3]))
    headdims, dstates = [8, 24, 64, 80], [8, 40, 64, 72, 128]
    if backend != "hopper":
        headdims, dstates = [1, 7, *headdims], [1, 7, 135, *dstates]
    dstate = draw(st.sampled_from(dstates))
    nangles = draw(st.sampled_from([dstate // 4, dstate // 2]) | st.integers(0, dstate // 2))
    return ngroups * draw(st.integers(1, 3)), draw(st.sampled_from(headdims)), ngroups, dstate, nangles


def draw_variations(draw, inputs):
    """Some inputs are left out, have another form, or have other strides."""
    if draw(st.booleans()):
        inputs["angles"] = inputs["angles"][..., :1, :].copy()
    if draw(st.booleans()):
        x = inputs["x"]
        inputs["D"] = np.random.default_rng(0).normal(0, 1, x.shape[-2:]).astype(accumulation_dtype(x.dtype))
    for name in draw(st.sets(st.sampled_from(["B_bias", "C_bias", "D", "z", *DFINAL]))):
        inputs.pop(name, None)
    return draw(st.dictionaries(st.sampled_from(sorted(inputs.keys() - {"cu_seqlens"})), st.sampled_from(STYLES)))


def dtypes_of(backend):
    return st.sampled_from([BFLOAT16, FLOAT16] + [FLOAT32] * (backend != "hopper") + [FLOAT64] * (backend == "cpu"))


@every_backend
@half_as_many
@given(data=st.data())
def test_results_and_gradients_match_the_recurrence(backend, data):
    draw, length = (
        data.draw,
        st.sampled_from([0, 1, 2, 63, 64, 65, 128, 129]) | st.integers(0, 80 if backend == "cpu" else 300),
    )
    layout = {"batch": draw(st.integers(1, 2))} if draw(st.booleans()) else {"padding": draw(st.integers(0, 9))}
    lengths = draw(st.lists(length, min_size=1, max_size=1 if "batch" in layout else 3))
    dtype, sizes = draw(dtypes_of(backend)), draw_sizes(draw, backend)
    inputs = calls.inputs_for(lengths, dtype, sizes, **layout, seed=draw(st.integers(0, 99)))
    inputs["log_decay"] *= draw(st.sampled_from([0.1, 1, 30]))
    if dtype == FLOAT64:
        inputs = {name: array if name == "cu_seqlens" else array.astype(dtype) for name, array in inputs.items()}
    if draw(st.booleans()):
        inputs = {name: array for name, array in inputs.items() if name not in INITIAL}
    for name in (*BY_TOKEN, "dy"):
        inputs[name][:, sum(lengths) :] = np.nan
    styles = draw_variations(draw, inputs)
    cuts = draw(st.none() | st.tuples(st.integers(1, 12), st.integers(0, 9)))
    with forced_schedule(*cuts) if cuts else contextlib.nullcontext():
        calls.check(backend, inputs, styles)


@both_devices
@given(data=st.data())
def test_a_step_is_one_token(backend, data):
    draw, rows = data.draw, data.draw(st.integers(1, 4))
    indices = draw(st.none() | st.permutations([-1, -5, *range(rows)]).map(lambda order: np.array(order[:3])))
    live = np.arange(rows) if indices is None else indices
    inputs = calls.of_forward(
        calls.inputs_for([1], draw(dtypes_of(backend)), draw_sizes(draw, backend), len(live), states=False)
    )
    pool = calls.random_state(STATE, rows, inputs)
    for name in draw(st.sets(st.sampled_from(STATE[1:]))):
        pool[name] = pool[name].astype(inputs["x"].dtype)
    inputs |= pool
    styles, before = draw_variations(draw, inputs), [part.copy() for part in pool.values()]
    given = {name: array for name, array in inputs.items() if name not in STATE}
    want, final = ssdnumba.reference.mamba3(**given, initial_state=[part[np.maximum(live, 0)] for part in before])

    token = inputs | {name: inputs[name][:, 0] for name in inputs.keys() & BY_TOKEN}
    y = calls.step(backend, token | ({} if indices is None else {"state_indices": indices}), styles)
    want[live < 0] = 0
    assert (
        worst_error(y, want[:, 0], None, np.maximum(abs(want[:, 0]), 1))
        <= MIXER_BOUNDS[y.dtype if y.dtype != FLOAT64 else FLOAT32].outputs
    )
    assert not y[live < 0].any()
    used, unused = live[live >= 0], np.setdiff1d(np.arange(rows), live)
    calls.assert_same_angles(pool["state_angle"][used], final[0][live >= 0], 1e-5)
    for name, part, old in zip(STATE, final, before, strict=True):
        assert np.array_equal(pool[name][unused], old[unused])
        if name != "state_angle":
            assert_rounded_once(pool[name][used], part[live >= 0])
