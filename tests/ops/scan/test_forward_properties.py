"""What holds for every call of `ssd`, on every backend."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ssdnumba import ssd
from ssdnumba.accuracy import BOUNDS, worst_error
from tests.harness import absolute_scan, assert_matches_reference, assert_same_bits, every_backend, gpu_backends, run
from tests.ops.scan.strategies import BY_TOKEN, PATTERNS, scans, tokens_of


@every_backend
@given(data=st.data())
def test_agrees_with_the_reference(backend, data):
    scan = data.draw(scans(backend))
    buffers = {"out": np.full_like(scan.inputs["x"], np.nan)} if data.draw(st.booleans()) else {}
    y, state = scan.run(ssd, scan.inputs | buffers)
    assert y.dtype == scan.dtypes["x"]
    assert_matches_reference((y, state), scan.inputs, **scan.options)


@every_backend
@given(data=st.data())
def test_every_element_is_within_its_bound_on_any_input(backend, data):
    scan = data.draw(scans(backend))
    inputs = data.draw(PATTERNS)(scan.inputs, np.random.default_rng(scan.seed))
    assert_matches_reference(scan.run(ssd, inputs), inputs, is_ordinary=False, **scan.options)


@every_backend
@given(data=st.data())
def test_a_sequence_cut_in_two_gives_the_whole(backend, data):
    scan = data.draw(scans(backend, packed=False))
    cut = data.draw(st.integers(0, scan.sizes["seqlen"]))
    head, middle = scan.run(ssd, tokens_of(scan.inputs, slice(cut)))
    tail, state = scan.run(ssd, tokens_of(scan.inputs, slice(cut, None)) | {"initial_state": middle})
    assert_matches_reference((np.concatenate([head, tail], 1), state), scan.inputs, **scan.options)


@every_backend
@given(data=st.data())
def test_is_linear_in_x(backend, data):
    scan = data.draw(scans(backend))
    inputs = {name: array for name, array in scan.inputs.items() if name != "initial_state"}
    x, random = inputs["x"], np.random.default_rng(scan.seed)
    first, second = (random.integers(-8, 9, x.shape) for _ in range(2))  # every combination is exact in 16 bits
    parts = [scan.run(ssd, inputs | {"x": values.astype(x.dtype)}) for values in (first, second, 2 * first - second)]
    scales = absolute_scan(inputs | {"x": 2 * abs(first) + abs(second)}, **scan.options)
    for one, other, combined, scale, axis in zip(*parts, scales, (2, 1), strict=True):
        expected = 2 * one.astype(float) - other.astype(float)
        assert worst_error(combined, expected, axis, scale) <= 2 * BOUNDS[x.dtype].outputs  # both sides are rounded


@every_backend
@given(data=st.data())
def test_later_tokens_change_no_earlier_output(backend, data):
    scan = data.draw(scans(backend, min_tokens=2))
    cut = data.draw(st.integers(1, scan.sizes["seqlen"] - 1))
    changed = {name: array.copy() for name, array in scan.inputs.items()}
    for name in changed.keys() & BY_TOKEN:
        changed[name][:, cut:] *= 3
    assert_same_bits(scan.run(ssd)[0][:, :cut], scan.run(ssd, changed)[0][:, :cut])


@every_backend
@given(data=st.data())
def test_batch_invariant_bits_ignore_neighbours_strides_and_schedule(backend, data):
    scan = data.draw(scans(backend, min_tokens=1))
    y, states = scan.run(ssd, batch_invariant=True)
    if not len(states):
        return
    index = data.draw(st.integers(0, len(states) - 1))
    where = (
        np.s_[index : index + 1] if scan.offsets is None else np.s_[:, scan.offsets[index] : scan.offsets[index + 1]]
    )
    alone = {name: array[where] if name in BY_TOKEN else array for name, array in scan.inputs.items()}
    alone.pop("cu_seqlens", None)
    if "initial_state" in alone:
        alone["initial_state"] = alone["initial_state"][index : index + 1]
    y_alone, state_alone = run(ssd, backend, alone, **scan.options, batch_invariant=True)
    assert_same_bits(y[where], y_alone)
    assert_same_bits(states[index : index + 1], state_alone)


@gpu_backends
@given(data=st.data())
def test_batch_invariant_bits_survive_a_cut_between_chunks(backend, data):
    scan = data.draw(scans(backend, packed=False))
    cut = 64 * data.draw(st.integers(0, scan.sizes["seqlen"] // 64))
    y, state = scan.run(ssd, batch_invariant=True)
    head, middle = scan.run(ssd, tokens_of(scan.inputs, slice(cut)), batch_invariant=True)
    tail, end = scan.run(
        ssd, tokens_of(scan.inputs, slice(cut, None)) | {"initial_state": middle}, batch_invariant=True
    )
    assert_same_bits(np.concatenate([head, tail], 1), y)
    assert_same_bits(end, state)


@every_backend
@given(data=st.data())
def test_a_pool_gives_the_results_of_its_rows(backend, data):
    scan = data.draw(scans(backend))
    nseqs = scan.sizes["batch"] if scan.offsets is None else len(scan.offsets) - 1
    shape = nseqs + 2, *(scan.sizes[name] for name in ("nheads", "headdim", "dstate"))
    dtype = np.float64 if scan.dtypes["x"] == np.float64 else np.float32
    before = np.random.default_rng(scan.seed).standard_normal(shape).astype(dtype)
    written = np.array(data.draw(st.permutations(range(nseqs + 2)))[:nseqs], np.int32)
    is_new = np.array([data.draw(st.booleans()) for _ in written], bool)
    pool = before.copy()
    indices = {"state_indices": written, "initial_state_indices": np.where(is_new, -1, written)}
    y, _ = scan.run(ssd, scan.inputs | indices | {"initial_state": pool, "final_state": pool})
    initial = np.where(is_new[:, None, None, None], 0, before[written])
    assert_matches_reference((y, pool[written]), scan.inputs | {"initial_state": initial}, **scan.options)
    assert_same_bits(np.delete(pool, written, 0), np.delete(before, written, 0))
