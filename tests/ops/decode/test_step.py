"""`ssd_step`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssdnumba import ArgumentError, reference, ssd, ssd_step
from ssdnumba.accuracy import BOUNDS, worst_error
from ssdnumba.dtypes import BFLOAT16, FLOAT32, GPU_FLOATS
from ssdnumba.samples import mamba_inputs
from tests.harness import (
    STYLES,
    absolute_scan,
    assert_matches_reference,
    assert_same_bits,
    both_devices,
    every_backend,
    run,
)
from tests.ops.scan.hard_inputs import sample
from tests.ops.scan.strategies import BY_TOKEN, log_decays, tokens_of


def token_of(inputs, index):
    return {
        name: array[:, index] if name in BY_TOKEN else array
        for name, array in inputs.items()
        if name != "initial_state"
    }


def expanded(token, dstate):
    """As `transformers` passes them."""
    shape = token["x"].shape
    per_channel = {"dt": shape, "log_decay": shape, "A": (*shape[1:], dstate), "D": shape[1:], "dt_bias": shape[1:]}
    given = {name: (token[name], full) for name, full in per_channel.items() if name in token}
    return token | {
        name: np.broadcast_to(a.reshape(a.shape + (1,) * (len(full) - a.ndim)), full)
        for name, (a, full) in given.items()
    }


@both_devices
@given(data=st.data())
def test_agrees_with_the_reference(backend, data):
    draw, floats = data.draw, st.sampled_from(GPU_FLOATS)
    batch, ngroups, dtype = draw(st.integers(1, 4)), draw(st.integers(1, 2)), draw(floats)
    nheads, sizes = (
        ngroups * draw(st.integers(1, 3)),
        st.one_of(st.sampled_from([16, 64, 128, 256, 520]), st.integers(1, 90)),
    )
    headdim, dstate, seed = draw(sizes), draw(sizes), draw(st.integers(0, 2**16))
    inputs = mamba_inputs(batch, 1, nheads, headdim, ngroups, dstate, dtype, seed)
    inputs["log_decay"] = (50 * log_decays(inputs["dt"].shape, seed)).astype(draw(floats))
    for name in draw(st.sets(st.sampled_from(["D", "z", "dt_bias", "log_decay"]))):
        del inputs[name]
    inputs |= {name: inputs[name].astype(draw(floats)) for name in ("dt", "A", "B", "C")}
    state = np.random.default_rng(seed).standard_normal((batch, nheads, headdim, dstate)).astype(draw(floats))
    inputs["initial_state"], token = state.copy(), token_of(inputs, 0)
    token = expanded(token, dstate) if draw(st.booleans()) else token
    styles = draw(st.dictionaries(st.sampled_from([*token, "state", "out"]), st.sampled_from(STYLES), max_size=3))
    options = {"dt_softplus": True, "dt_limit": draw(st.sampled_from([(0, np.inf), (0.02, 0.08)]))}
    y = run(ssd_step, backend, token | {"state": state, "out": np.full_like(token["x"], np.nan)}, styles, **options)
    assert_matches_reference((y[:, None], None), inputs, **options)
    scale = absolute_scan(inputs, **options)[1] if state.size // nheads < 64 else None
    assert worst_error(state, reference.ssd(**inputs, **options)[1], 1, scale) <= BOUNDS[state.dtype].outputs


@both_devices
@pytest.mark.parametrize("A_per_state", [False, True])
@pytest.mark.parametrize("has_log_decay", [False, True])
def test_steps_and_decays_per_channel(backend, A_per_state, has_log_decay):
    random = np.random.default_rng(0)
    state, x, dt, z = (random.standard_normal(shape, np.float32) for shape in [(2, 3, 20, 16), *[(2, 3, 20)] * 3])
    B, C, D, bias = (random.standard_normal(shape, np.float32) for shape in [(2, 1, 16)] * 2 + [(3, 20)] * 2)
    A = np.broadcast_to(-random.random((3, 20, 16 if A_per_state else 1), np.float32), (3, 20, 16))
    step, log_decay = np.logaddexp(0, dt.astype(float) + bias)[..., None], -random.random(dt.shape, np.float32)
    want = state * np.exp(step * A + has_log_decay * log_decay[..., None]) + step * x[..., None] * B[:, :, None]
    inputs = {"state": state, "x": x, "dt": dt, "A": A, "B": B, "C": C, "D": D, "z": z, "dt_bias": bias}
    inputs |= {"log_decay": log_decay} if has_log_decay else {}
    y = run(ssd_step, backend, inputs, dt_softplus=True)
    assert worst_error(state, want, 1) <= BOUNDS[FLOAT32].outputs
    assert worst_error(y, ((want * C[:, :, None]).sum(-1) + D * x) * z / (1 + np.exp(-z)), 1) <= BOUNDS[FLOAT32].outputs


@every_backend
def test_a_prefill_of_37_tokens_and_then_steps_give_one_call(backend):
    inputs = sample(50)
    head, state = run(ssd, backend, tokens_of(inputs, slice(37)), dt_softplus=True)
    steps = [run(ssd_step, backend, token_of(inputs, t) | {"state": state}, dt_softplus=True) for t in range(37, 50)]
    assert_matches_reference((np.concatenate([head, np.stack(steps, 1)], 1), state), inputs, dt_softplus=True)


@both_devices
@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
@pytest.mark.parametrize("where", ["dense", "host"])
def test_a_pool_with_a_padding_slot(backend, dtype, where):
    inputs = sample(1, batch=3, nseqs=5)
    before, token = inputs["initial_state"].astype(dtype), token_of(inputs, 0)
    token["x"][1] = np.nan
    pool, rows = before.copy(), before[[3, 1, 0]]
    y = run(ssd_step, backend, token | {"state": pool, "state_indices": np.array([3, -1, 0])}, {"state_indices": where})
    assert_same_bits(y[::2], run(ssd_step, backend, token | {"state": rows})[::2])
    assert not y[1].astype(FLOAT32).any()
    assert_same_bits(pool[[3, 0]], rows[::2])
    assert_same_bits(pool[[1, 2, 4]], before[[1, 2, 4]])


@both_devices
def test_an_index_past_the_pool(backend):
    inputs = sample(1, batch=2)
    call = token_of(inputs, 0) | {"state": inputs["initial_state"].copy(), "state_indices": np.array([2, 2**32])}
    with pytest.raises(ArgumentError, match="but state has only 2 rows"):
        run(ssd_step, backend, call, {"state_indices": "host"})
    if backend != "cpu":
        run(ssd_step, backend, call)
    assert_same_bits(call["state"], inputs["initial_state"])


@both_devices
@pytest.mark.parametrize("name", ["state", "dt", "A", "C", "dt_bias"])
def test_a_wrong_shape(backend, name):
    inputs = sample(1)
    call = token_of(inputs, 0) | {"state": inputs["initial_state"]}
    with pytest.raises(ArgumentError, match=f"{name} has shape"):
        run(ssd_step, backend, call | {name: call[name][..., 1:]})
