"""`seq_idx` in the scan, the convolution and the mixer."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ssdnumba
from ssdnumba import ArgumentError, ArgumentTypeError, conv1d, mixer, reference, ssd, ssd_backward
from ssdnumba.dtypes import FLOAT32, INT32, accumulation_dtype
from ssdnumba.ops.scan.kernels.arguments import REPLAY, RESUME, STREAM_K
from tests.harness import (
    STYLES,
    assert_matches_reference,
    assert_rounded_once,
    assert_same_bits,
    every_backend,
    forced_schedule,
    gpu_backends,
    run,
)
from tests.ops.mixer import test_mixer
from tests.ops.scan.gradients import assert_gradients_match, with_output_gradients
from tests.ops.scan.hard_inputs import sample
from tests.ops.scan.strategies import BY_TOKEN, labels, scans

fewer = settings(max_examples=settings.default.max_examples // 2)


@st.composite
def marked_scans(draw, backend):
    scan = draw(scans(backend, packed=False))
    scan.inputs["seq_idx"] = draw(labels(scan.sizes["batch"], scan.sizes["seqlen"]))
    scan.styles["seq_idx"] = draw(st.sampled_from(["dense", "host", "reversed", "spread"]))
    return scan


def poisoned(inputs, where, value=np.nan):
    """With that value at those tokens of every tensor."""
    changed = {name: inputs[name].copy() for name in inputs.keys() & {*BY_TOKEN, "zxbcdt"}}
    for array in changed.values():
        array[where] = value
    return inputs | changed


def test_the_reference_gives_each_document_alone():
    inputs, seq_idx = sample(9, FLOAT32), np.array([[4, 4, 4, -1, -1, 4, 4, 0, 0]])
    y, state = reference.ssd(**inputs, seq_idx=seq_idx)
    initial = np.concatenate([inputs["initial_state"], np.zeros((3, 2, 64, 128))])
    want, states = reference.ssd(**inputs | {"initial_state": initial}, cu_seqlens=[0, 3, 5, 7, 9])
    want[:, 3:5] = 0
    assert np.array_equal(y, want) and np.array_equal(state, states[3:])


@every_backend
@given(data=st.data())
def test_the_scan_agrees_with_the_reference(backend, data):
    scan = data.draw(marked_scans(backend))
    buffers = {"out": np.full_like(scan.inputs["x"], np.nan)} if data.draw(st.booleans()) else {}
    results = scan.run(ssd, poisoned(scan.inputs, scan.inputs["seq_idx"] < 0) | buffers)
    assert_matches_reference(results, scan.inputs, **scan.options)


@every_backend
@fewer
@given(data=st.data())
def test_the_scans_gradients_agree_with_autograd(backend, data):
    scan = data.draw(marked_scans(backend))
    inputs = with_output_gradients(scan.inputs, scan.seed, on_state=data.draw(st.booleans()))
    gradients = scan.run(ssd_backward, poisoned(inputs, inputs["seq_idx"] < 0))
    assert_gradients_match(gradients, inputs, **scan.options)


@every_backend
@fewer
@given(data=st.data())
def test_pools_and_checkpoints_have_a_state_for_each_row(backend, data):
    scan = data.draw(marked_scans(backend))
    inputs = {name: array for name, array in scan.inputs.items() if name != "initial_state"}
    batch, seqlen, *head = inputs["x"].shape
    shape, dtype = (2 * batch + 1, *head, scan.sizes["dstate"]), accumulation_dtype(inputs["x"].dtype)
    before = np.random.default_rng(scan.seed).standard_normal(shape).astype(dtype)
    rows, checkpoints = np.reshape(data.draw(st.permutations(range(-1, 2 * batch + 1)))[: 2 * batch], (2, batch))
    offsets = np.array([data.draw(st.integers(0, seqlen) | st.just(0)) for _ in rows])
    indices = {"state_indices": rows, "checkpoint_indices": checkpoints, "checkpoint_offsets": offsets}
    y, pool = scan.run(ssd, inputs | indices | dict.fromkeys(("initial_state", "final_state"), before.copy()))

    def first_tokens(index, count):
        cut = {name: inputs[name][index, None, :count] for name in inputs.keys() & {*BY_TOKEN, "seq_idx"}}
        return inputs | cut | {"initial_state": before[rows[index], None]}

    for index in np.flatnonzero(rows >= 0):
        results = y[index, None], pool[rows[index], None]
        assert_matches_reference(results, first_tokens(index, seqlen), **scan.options)
        if checkpoints[index] >= 0:
            results = None, pool[checkpoints[index], None]
            assert_matches_reference(results, first_tokens(index, offsets[index]), **scan.options)
    assert not y[rows < 0].any()
    untouched = np.setdiff1d(range(len(pool)), [*rows, *checkpoints[rows >= 0]])
    assert_same_bits(pool[untouched], before[untouched])


SEQ_IDX = np.repeat([[-1, 0, 1, -1, 1, 2, 3], [5, 6, 7, 8, 9, -1, -1]], [2, 60, 3, 70, 1, 60, 105], 1).astype(INT32)


def call_of(name):
    """The inputs and the options."""
    seqlen, of_mixer = SEQ_IDX.shape[1], test_mixer.sample(SEQ_IDX.shape[1], batch=2, nseqs=2)
    of_scan = sample(seqlen, batch=2)
    inputs, options = {
        "ssd": (of_scan | {"z": of_scan["x"][:, ::-1].copy()}, {"dt_softplus": True}),
        "conv1d": (
            {"x": of_mixer["zxbcdt"][..., :128], "weight": of_mixer["conv_weight"], "bias": of_mixer["conv_bias"]},
            {"activation": "silu"},
        ),
        "mixer": (of_mixer, test_mixer.SIZES),
        "mixer without a norm": ({n: array for n, array in of_mixer.items() if n != "norm_weight"}, test_mixer.SIZES),
    }[name]
    return inputs | {"seq_idx": SEQ_IDX}, options


every_operation = pytest.mark.parametrize("name", ["ssd", "conv1d", "mixer", "mixer without a norm"])


@every_backend
@every_operation
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nothing_in_one_document_changes_a_bit_of_another(backend, name, value):
    function, (inputs, options) = getattr(ssdnumba, name.split()[0]), call_of(name)
    is_bad = np.isin(SEQ_IDX, [0, 2, 6, 9, -1])
    (y, *states), (dirty_y, *dirty_states) = (
        run(function, backend, each, **options) for each in (inputs, poisoned(inputs, is_bad, value))
    )
    assert_same_bits(dirty_y[~is_bad], y[~is_bad])
    assert not dirty_y[SEQ_IDX < 0].any() and not np.isfinite(dirty_y[SEQ_IDX == 2].astype(FLOAT32)).all()
    for got, want in zip(dirty_states, states, strict=True):
        assert_same_bits(got, want)
        assert got[0].any() and not got[1].any()  # the second row ends in padding


@every_backend
@every_operation
@pytest.mark.parametrize("style", STYLES[:3])
def test_padding_reaches_no_gradient(backend, name, style):
    (inputs, options), name = call_of(name), name.split()[0]
    y, *states = run(getattr(ssdnumba, name), backend, inputs, **options)
    names = ("dfinal_conv_state", "dfinal_state")[-len(states) :]
    inputs |= {"dy": y + np.ones_like(y)} | {n: np.ones_like(state) for n, state in zip(names, states, strict=True)}
    clean, dirty = (
        run(getattr(ssdnumba, f"{name}_backward"), backend, each, dict.fromkeys(inputs, style), **options)
        for each in (inputs, poisoned(inputs, SEQ_IDX < 0))
    )
    for field, got, want in zip(clean._fields, dirty, clean, strict=True):
        if got is not None:
            assert np.isfinite(got.astype(FLOAT32)).all(), field
            np.testing.assert_array_equal(got, want, field)
            assert field not in (*BY_TOKEN, "zxbcdt") or not got[SEQ_IDX < 0].any(), field


@every_backend
@fewer
@given(data=st.data())
def test_the_convolution_agrees_with_the_reference(backend, data):
    random, seqlen, width = np.random.default_rng(0), data.draw(st.integers(0, 140)), data.draw(st.integers(2, 4))
    shapes = {"x": (2, seqlen, 12), "weight": (12, width), "bias": 12, "initial_state": (2, 12, width - 1)}
    inputs = {name: random.standard_normal(shape, FLOAT32) for name, shape in shapes.items()}
    inputs |= {"seq_idx": data.draw(labels(2, seqlen)), "mask": random.choice([0, 1, 1.5], (2, seqlen)).astype(FLOAT32)}
    results = run(conv1d, backend, poisoned(inputs, inputs["seq_idx"] < 0), activation="silu")
    for got, want in zip(results, reference.conv1d(**inputs, activation="silu"), strict=True):
        assert_rounded_once(got, want)


@every_backend
def test_thousands_of_documents(backend):
    inputs = sample(9001, batch=2, headdim=8, dstate=8)
    inputs["seq_idx"] = np.random.default_rng(0).choice([-1, 0, 0, 0, 0, 1], (2, 9001))
    assert_matches_reference(run(ssd, backend, inputs, dt_softplus=True), inputs, dt_softplus=True)


@gpu_backends
@pytest.mark.parametrize(("handover", "multiprocessors"), [(STREAM_K, 3), (REPLAY, 12), (RESUME, 12)])
def test_every_way_across_a_cut(backend, handover, multiprocessors):
    inputs = sample(1500, batch=2, nheads=4, ngroups=4, headdim=16)
    inputs["A"] /= 200  # the state must still matter many chunks later
    inputs["seq_idx"] = np.repeat([[0, -1, 1], [2, 2, 2]], [700, 400, 400], 1)
    with forced_schedule(multiprocessors, lambda c: c.has_cuts and c.handover == handover):
        results = run(ssd, backend, inputs, dt_softplus=True)
    assert_matches_reference(results, inputs, dt_softplus=True)


@every_backend
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cu_seqlens": np.array([0, 5])}, ArgumentError, "seq_idx and cu_seqlens are both given"),
        ({"seq_idx": np.zeros(5, INT32)}, ArgumentError, r"seq_idx has shape \(5,\)"),
        ({"seq_idx": np.zeros((1, 5), FLOAT32)}, ArgumentTypeError, "seq_idx has dtype float32"),
    ],
)
def test_bad_input(backend, change, error, message):
    with pytest.raises(error, match=message):
        run(mixer, backend, test_mixer.sample(5) | {"seq_idx": np.zeros((1, 5), INT32)} | change, **test_mixer.SIZES)
