"""Inputs of the kinds that have broken other SSD kernels."""

from itertools import pairwise

import numpy as np
import pytest

from ssdnumba import ArgumentError, reference, ssd
from ssdnumba.accuracy import BOUNDS, worst_error
from ssdnumba.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ssdnumba.ops.scan.kernels.arguments import REPLAY, RESUME, STREAM_K
from tests.harness import (
    STYLES,
    assert_matches_reference,
    assert_same_bits,
    every_backend,
    forced_schedule,
    gpu_backends,
    run,
)
from tests.ops.scan.hard_inputs import OFFSETS, every_backend_and_dtype, sample, with_strong_decay
from tests.ops.scan.strategies import Scan, tokens_of


def check(backend, inputs, styles=None, dt_softplus=True):
    results = run(ssd, backend, inputs, styles, dt_softplus=dt_softplus)
    assert_matches_reference(results, inputs, dt_softplus=dt_softplus)
    return results


@every_backend
def test_a_batch_past_the_grid_limit(backend):
    few = sample(3, batch=16, nheads=1, headdim=8, dstate=8)
    many = {name: np.concatenate([array] * 4096) if array.ndim > 1 else array for name, array in few.items()}
    for small, large in zip(check(backend, few), run(ssd, backend, many, dt_softplus=True), strict=True):
        assert_same_bits(np.concatenate([small] * 4096), large)


@every_backend
def test_a_million_tokens(backend):
    inputs = sample(2**20, nheads=1, headdim=8, dstate=8)
    inputs["A"][:], inputs["dt_bias"][:] = -8, -3
    y, state = run(ssd, backend, inputs, dt_softplus=True)
    assert np.isfinite(y.astype(FLOAT32)).all()
    for stop in (2**19 + 999, 2**20):  # the decay forgets all but the last few hundred tokens
        want_y, want_state = reference.ssd(**tokens_of(inputs, slice(stop - 2000, stop)), dt_softplus=True)
        assert worst_error(y[:, stop - 1000 : stop], want_y[:, 1000:], 2) <= BOUNDS[BFLOAT16].outputs
    assert worst_error(state, want_state, 1) <= BOUNDS[BFLOAT16].outputs


@every_backend_and_dtype
@pytest.mark.parametrize("ordinary_share", [0, 0.05, 0.7])
def test_strong_decay(backend, dtype, ordinary_share):
    check(backend, with_strong_decay(sample(130, dtype), ordinary_share), dt_softplus=False)


@every_backend_and_dtype
@pytest.mark.parametrize(("A", "seqlen"), [(0, 300), (-1e-4, 65536), (0.01, 200)])
def test_weak_decay_and_growth(backend, dtype, A, seqlen):
    inputs = sample(seqlen, dtype, nheads=1, headdim=8, dstate=16)
    inputs["A"][:], inputs["dt"][:], inputs["dt_bias"][:] = A, 1 if A > 0 else 0.05, 0
    check(backend, inputs, dt_softplus=False)


@every_backend_and_dtype
def test_softplus_over_its_range(backend, dtype):
    raw = [-7, -1, 0, 15, 25, 100] if dtype == FLOAT16 else [-100, -60, -20, -7, 0, 15, 25, 100]
    inputs = sample(70, dtype, nheads=len(raw))
    inputs["dt_bias"] = np.array(raw, FLOAT32)
    del inputs["D"], inputs["initial_state"]  # they would hide an error in a tiny step
    check(backend, inputs)


@every_backend
def test_a_state_past_the_range_of_float16(backend):
    inputs = sample(256, FLOAT16)
    inputs["x"][:], inputs["B"][:], inputs["dt"][:], inputs["A"][:], inputs["dt_bias"][:] = 32, 16, 1, 0, 0
    inputs["C"] = (abs(inputs["C"]) / 1024).astype(FLOAT16)
    y, state = run(ssd, backend, inputs)
    want_y, want_state = reference.ssd(**inputs)
    assert want_state.min() > 65504
    assert worst_error(state, want_state, 1) <= BOUNDS[FLOAT16].outputs
    finite = np.isfinite(y)
    assert finite[:, :64].all()
    assert worst_error(np.where(finite, y, 0), np.where(finite, want_y, 0), 2) <= BOUNDS[FLOAT16].outputs


@every_backend_and_dtype
def test_small_integers_give_exact_results(backend, dtype):
    random, inputs = np.random.default_rng(3), sample(200, dtype, nheads=4)
    for name in ("x", "B", "C", "D", "initial_state"):
        shape = inputs[name].shape
        inputs[name] = (random.integers(-1, 2, shape) * (random.random(shape) < 0.2)).astype(inputs[name].dtype)
    inputs["dt"][:], inputs["A"][:], inputs["dt_bias"][:] = 1, 0, 0
    for got, want in zip(run(ssd, backend, inputs), reference.ssd(**inputs), strict=True):
        np.testing.assert_array_equal(got.astype(float), want.astype(got.dtype).astype(float))


@every_backend
@pytest.mark.parametrize("seqlen", [1, 63, 64, 65, 127, 129])
def test_lengths_around_a_chunk(backend, seqlen):
    check(backend, sample(seqlen, batch=2))


@every_backend
def test_one_token_whose_terms_nearly_cancel(backend):
    inputs = sample(1, nheads=64)
    del inputs["initial_state"]
    without_skip = reference.ssd(**inputs | {"D": np.zeros(64)}, dt_softplus=True)[0]
    inputs["D"] = (-0.9 * without_skip[0, 0, :, 0] / inputs["x"][0, 0, :, 0].astype(float)).astype(FLOAT32)
    check(backend, inputs)


@every_backend
@pytest.mark.parametrize(("batch", "seqlen"), [(2, 0), (0, 5)])
def test_empty_input_returns_the_initial_state(backend, batch, seqlen):
    inputs = sample(seqlen, batch=batch)
    y, state = run(ssd, backend, inputs)
    assert y.shape == inputs["x"].shape
    assert_same_bits(state, inputs["initial_state"])


@every_backend
@pytest.mark.parametrize(
    ("headdim", "dstate", "heads_per_group"),
    [
        (1, 1, 1),
        (8, 16, 3),
        (24, 96, 7),
        (80, 256, 1),
        (512, 16, 3),
        (640, 96, 1),
        (1, 256, 7),
        (64, 1, 3),
        (16, 328, 1),
    ],
)
def test_sizes(backend, headdim, dstate, heads_per_group):
    inputs = sample(70, nheads=2 * heads_per_group, ngroups=2, headdim=headdim, dstate=dstate)
    if backend == "hopper" and (headdim % 8 or dstate % 8 or dstate > 256):
        with pytest.raises(ArgumentError, match=r"headdim|dstate"):
            run(ssd, backend, inputs)
        backend = "auto"
    check(backend, inputs)


@every_backend
@pytest.mark.parametrize("style", STYLES)
def test_strides_change_no_bit(backend, style):
    inputs = sample(100, batch=2)
    inputs["z"] = inputs["x"][::-1].copy()
    buffers = {"out": np.full_like(inputs["x"], np.nan), "final_state": np.full_like(inputs["initial_state"], np.nan)}
    strided = run(ssd, backend, inputs | buffers, dict.fromkeys(inputs | buffers, style), dt_softplus=True)
    for got, want in zip(strided, check(backend, inputs), strict=True):
        assert_same_bits(got, want)


@every_backend
@pytest.mark.parametrize("axis", range(4))
def test_strides_of_zero(backend, axis):
    inputs = sample(100, batch=2, nheads=4, ngroups=2)
    for name, array in inputs.items():
        if axis < array.ndim:
            inputs[name] = np.broadcast_to(array.take([0], axis), array.shape)
    check(backend, inputs)


@every_backend
def test_out_may_be_x_itself(backend):
    inputs = sample(700)
    expected = check(backend, inputs)
    assert_same_bits(run(ssd, backend, inputs | {"out": inputs["x"]}, dt_softplus=True)[0], expected[0])


@every_backend
@pytest.mark.parametrize("where", ["dense", "host"])
def test_packed_sequences_with_padding(backend, where):
    y, _ = check(backend, sample(300, nseqs=5) | {"cu_seqlens": OFFSETS}, {"cu_seqlens": where})
    assert not y[:, 200:].astype(FLOAT32).any()


@every_backend
def test_thousands_of_tiny_sequences(backend):
    offsets = np.concatenate([[0], np.random.default_rng(4).integers(1, 4, 3000).cumsum()])
    check(backend, sample(offsets[-1], headdim=16, dstate=16, nseqs=3000) | {"cu_seqlens": offsets})


@every_backend
@pytest.mark.parametrize("poisoned", [1, 2, 4, 5])
def test_a_sequence_of_nan_reaches_no_other(backend, poisoned):
    inputs = sample(230, nseqs=5) | {"cu_seqlens": OFFSETS}
    inputs["z"] = inputs["x"].copy()
    clean_y, clean_states = check(backend, inputs)
    start, stop = list(pairwise([*OFFSETS, 230]))[poisoned]
    for name in ("x", "dt", "B", "C", "z"):
        inputs[name][:, start:stop] = np.nan
    inputs["initial_state"][poisoned : poisoned + 1] = np.nan
    y, states = run(ssd, backend, inputs, dt_softplus=True)
    others = [index for index in range(5) if index != poisoned]
    assert_same_bits(states[others], clean_states[others])
    if poisoned < 5:
        assert np.isnan(y[:, start:stop].astype(FLOAT32)).all()
        y[:, start:stop] = clean_y[:, start:stop]
    assert_same_bits(y, clean_y)


@gpu_backends
@pytest.mark.parametrize("headdim", [64, 32])
@pytest.mark.parametrize("length", [1, 16, 17, 33, 48, 49])
def test_a_short_sequence_in_a_block_that_has_just_scanned_nan(backend, headdim, length):
    """It leaves some of the block's scores as they were."""
    inputs, ours = sample(256 + length, headdim=headdim, nseqs=3), slice(128, 128 + length)
    inputs["cu_seqlens"] = np.array([0, ours.start, ours.stop, ours.stop + 128])
    with forced_schedule(1, 0):
        clean = check(backend, inputs)[0]
        inputs["B"][:, : ours.start] = inputs["B"][:, ours.stop :] = np.nan
        assert_same_bits(run(ssd, backend, inputs, dt_softplus=True)[0][:, ours], clean[:, ours])


@every_backend
def test_continuation_from_token_37(backend):
    inputs = sample(150)
    head, middle = check(backend, tokens_of(inputs, slice(37)))
    tail, state = check(backend, tokens_of(inputs, slice(37, None)) | {"initial_state": middle})
    assert_matches_reference((np.concatenate([head, tail], 1), state), inputs, dt_softplus=True)


@every_backend
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("pool_dtype", [FLOAT32, BFLOAT16])
def test_a_pool_with_padding_and_a_recycled_slot(backend, packed, pool_dtype):
    inputs = sample(70, batch=3, nseqs=5)
    before = inputs["initial_state"].astype(pool_dtype)
    before[0] = np.nan
    pool = before.copy()
    call = inputs | {"initial_state": pool, "final_state": pool}
    call |= {"state_indices": np.array([3, -1, 0]), "initial_state_indices": np.array([3, 2, -1])}
    if packed:
        call |= {name: inputs[name].reshape(1, 210, *inputs[name].shape[2:]) for name in ("x", "dt", "B", "C")}
        call["cu_seqlens"] = np.array([0, 70, 140, 210])
    y = run(ssd, backend, call, dt_softplus=True)[0].reshape(inputs["x"].shape)
    real = {name: array[::2] if array.ndim > 1 else array for name, array in inputs.items()}
    real["initial_state"] = np.stack([before[3], np.zeros_like(before[0])])
    assert_matches_reference((y[::2], pool[[3, 0]]), real, dt_softplus=True)
    assert not y[1].astype(FLOAT32).any()
    assert_same_bits(pool[[1, 2, 4]], before[[1, 2, 4]])


@gpu_backends
@pytest.mark.parametrize("pick", range(4))
@pytest.mark.parametrize("offsets", [[0, 500, 90, 600], [7, -5, 2**40, 3], [0, 600, 0, 600], [900, 800, 700, 601]])
def test_bad_values_on_the_gpu_do_no_harm(backend, offsets, pick):
    inputs = sample(600, nseqs=4)
    pool, before = inputs["initial_state"], inputs["initial_state"].copy()
    bad = {"cu_seqlens": np.array(offsets), "state_indices": np.array([1, 4, 2**33]), "final_state": pool}
    with forced_schedule(5, pick):
        run(ssd, backend, inputs | bad | {"initial_state_indices": np.array([77, 0, 1])}, dt_softplus=True)
    assert_same_bits(pool[[0, 2, 3]], before[[0, 2, 3]])


@every_backend
def test_mixed_dtypes(backend):
    wide = sample(150, FLOAT32)
    inputs = wide | {name: wide[name].astype(BFLOAT16) for name in ("x", "A", "D", "dt_bias")}
    y, state = check(backend, inputs)
    assert (y.dtype, state.dtype) == (BFLOAT16, FLOAT32)


@pytest.mark.hopper
@pytest.mark.parametrize("head_tiles", [1, 2])
@pytest.mark.parametrize(("handover", "multiprocessors"), [(STREAM_K, 2), (REPLAY, 24), (RESUME, 24), (RESUME, 70)])
def test_every_way_across_a_cut(head_tiles, handover, multiprocessors):
    inputs = sample(1500, batch=3 if handover == STREAM_K else 1, nheads=6 if multiprocessors == 24 else 2)
    inputs["A"] /= 200  # the state must still matter many chunks later
    if handover == STREAM_K and head_tiles == 1:
        multiprocessors = 4

    def is_wanted(choice):
        return choice.has_cuts and (choice.bundling.head_tiles, choice.schedule.handover) == (head_tiles, handover)

    with forced_schedule(multiprocessors, is_wanted):
        results = check("hopper", inputs)
        pool = inputs["initial_state"].copy()
        in_place = run(ssd, "hopper", inputs | {"initial_state": pool, "final_state": pool}, dt_softplus=True)
        for got, want in zip(in_place, results, strict=True):
            assert_same_bits(got, want)


@pytest.mark.hopper
@pytest.mark.parametrize(("multiprocessors", "cuts"), [(7, 1), (8, 1), (12, 2), (15, 2)])
def test_blocks_that_share_the_starts_of_chains_change_no_bit(multiprocessors, cuts):
    inputs = sample(1500, nheads=5, ngroups=1)
    inputs["A"] /= 200
    with forced_schedule(multiprocessors, lambda c: not c.has_cuts):
        whole = check("hopper", inputs)
    with forced_schedule(multiprocessors, lambda c: len({*c.cuts} - {0}) == cuts):
        for got, want in zip(check("hopper", inputs), whole, strict=True):
            assert_same_bits(got, want)


@pytest.mark.hopper
@pytest.mark.parametrize(("multiprocessors", "cuts"), [(7, 1), (12, 2)])
@pytest.mark.parametrize(("length", "row"), [(1500, 1), (1100, 1), (70, 1), (0, 1), (1500, -1)])
def test_one_packed_prompt_in_a_pool_may_end_before_any_cut(multiprocessors, cuts, length, row):
    """A short one's final state is written while other blocks have yet to read its initial one."""
    inputs = sample(1500, nheads=5, ngroups=1, nseqs=3) | {"cu_seqlens": np.array([0, length])}
    inputs |= {"A": inputs["A"] / 200, "state_indices": np.array([row])}
    inputs |= {"checkpoint_offsets": np.array([length // 2]), "checkpoint_indices": np.array([2])}
    found = []
    for pick in (lambda c: not c.has_cuts, lambda c: len({*c.cuts} - {0}) == cuts):
        pool = inputs["initial_state"].copy()
        with forced_schedule(multiprocessors, pick):
            found.append(run(ssd, "hopper", inputs | {"initial_state": pool, "final_state": pool}, dt_softplus=True))
    for got, want in zip(*found, strict=True):
        assert_same_bits(got, want)


@every_backend
def test_a_small_head_whose_gate_leaves_one_large_element(backend):
    sizes = {"batch": 1, "seqlen": 64, "nheads": 3, "headdim": 8, "ngroups": 1, "dstate": 8}
    dtypes = dict.fromkeys(("x", "dt", "B", "C", "z", "dt_bias"), BFLOAT16) | {"A": FLOAT16}
    options = {"dt_softplus": True, "dt_limit": (0.0211, 0.0803)}
    scan = Scan(backend, sizes, dtypes, (3, 8), None, options, styles={}, schedule=(2, 0), seed=2)
    inputs = scan.inputs | {"initial_state": np.random.default_rng(2).standard_normal((1, 3, 8, 8)).astype(FLOAT32)}
    assert_matches_reference(scan.run(ssd, inputs), inputs, **options)


@every_backend
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("seqlen", "headdim", "dstate"), [(1, 64, 128), (2, 64, 256), (8, 8, 8), (64, 8, 8), (200, 8, 8)]
)
def test_a_thousand_small_heads(backend, gated, seqlen, headdim, dstate):
    inputs = sample(seqlen, nheads=1000, ngroups=250, headdim=headdim, dstate=dstate)
    if gated:
        inputs["z"] = np.random.default_rng(6).standard_normal(inputs["x"].shape).astype(BFLOAT16)
    check(backend, inputs)


@pytest.mark.hopper
@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("pick", range(6))
def test_narrow_heads_and_a_short_last_chunk_across_cuts(pick, batch_invariant):
    for seqlen, headdim in ((250, 8), (330, 64)):
        inputs = sample(seqlen, headdim=headdim)
        inputs["A"] /= 200
        with forced_schedule(8, pick):
            results = run(ssd, "hopper", inputs, dt_softplus=True, batch_invariant=batch_invariant)
        assert_matches_reference(results, inputs, dt_softplus=True)
