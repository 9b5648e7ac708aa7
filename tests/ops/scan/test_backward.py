"""`ssd_backward`: properties, then the hard cases."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssdnumba import ArgumentError, ssd, ssd_backward
from ssdnumba.accuracy import BOUNDS
from ssdnumba.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ssdnumba.ops.scan.kernels.arguments import REPLAY, RESUME, STREAM_K
from tests.criterion import assert_meets_criterion
from tests.harness import STYLES, assert_same_bits, both_devices, every_backend, forced_schedule, gpu_backends, run
from tests.ops.scan.gradients import assert_gradients_match, with_output_gradients
from tests.ops.scan.hard_inputs import OFFSETS, every_backend_and_dtype, sample, with_strong_decay
from tests.ops.scan.recurrence import expected_gradients, noisy_scans
from tests.ops.scan.strategies import BY_TOKEN, PATTERNS, Scan, log_decays, positive, scans, tokens_of

slow_oracle = settings(max_examples=settings.default.max_examples // 2)


@every_backend
@slow_oracle
@given(data=st.data())
def test_agrees_with_autograd(backend, data):
    scan = data.draw(scans(backend, ordinary=True))
    inputs = with_output_gradients(scan.inputs, scan.seed, on_state=data.draw(st.booleans()))
    assert_gradients_match(scan.run(ssd_backward, inputs), inputs, **scan.options)


@every_backend
@slow_oracle
@given(data=st.data())
def test_a_sequence_cut_in_two_and_chained_gives_the_gradients_of_the_whole(backend, data):
    scan = data.draw(scans(backend, packed=False, ordinary=True))
    cut = data.draw(st.integers(0, scan.sizes["seqlen"]))
    middle = scan.run(ssd, tokens_of(scan.inputs, slice(cut)))[1]
    # The two halves of these are added, so they must not be rounded first.
    wide = {name: scan.inputs[name].astype(middle.dtype) for name in ("A", "D", "dt_bias") if name in scan.inputs}
    inputs = with_output_gradients(scan.inputs | wide, scan.seed)
    tail = scan.run(ssd_backward, tokens_of(inputs, slice(cut, None)) | {"initial_state": middle})
    head = scan.run(ssd_backward, tokens_of(inputs, slice(cut)) | {"dfinal_state": tail.initial_state})
    joined = head._asdict()
    for name in inputs.keys() & joined.keys() - {"initial_state"}:
        halves = joined[name], getattr(tail, name)
        joined[name] = np.concatenate(halves, 1) if name in BY_TOKEN else np.add(*halves)
    assert_gradients_match(type(head)(**joined), inputs, **scan.options)


@every_backend
@slow_oracle
@given(data=st.data())
def test_every_element_is_within_its_bound_on_any_input(backend, data):
    scan, pattern = data.draw(scans(backend)), data.draw(st.one_of(st.none(), PATTERNS))
    inputs = with_output_gradients(scan.inputs, scan.seed, on_state=data.draw(st.booleans()))
    if pattern is not None:  # the sums over repeated tokens may pass float16's range
        inputs |= {
            name: inputs[name].astype(FLOAT32) for name in inputs.keys() & {"dt", "A", "D", "dt_bias", "log_decay"}
        }
        inputs = pattern(inputs, np.random.default_rng(scan.seed))
    assert_gradients_match(scan.run(ssd_backward, inputs), inputs, pattern is None, **scan.options)


def check(backend, inputs, styles=None, **options):
    inputs, options = inputs if "dy" in inputs else with_output_gradients(inputs), {"dt_softplus": True} | options
    gradients = run(ssd_backward, backend, inputs, styles, **options)
    assert_gradients_match(gradients, inputs, **options)
    return gradients


@every_backend_and_dtype
@pytest.mark.parametrize("ordinary_share", [0.05, 0.7])
def test_strong_decay(backend, dtype, ordinary_share):
    inputs = with_strong_decay(sample(390, dtype, nheads=8, headdim=16, dstate=32), ordinary_share)
    inputs["dt"] = inputs["dt"].astype(FLOAT32)  # its true gradient is past the range of float16
    check(backend, inputs, dt_softplus=False)


@every_backend_and_dtype
def test_decay_that_lets_almost_nothing_through(backend, dtype):
    inputs = sample(130, dtype, nheads=8, headdim=16, dstate=32)
    inputs["dt"] = np.exp(np.random.default_rng(0).uniform(np.log(0.3), np.log(26), inputs["dt"].shape)).astype(dtype)
    inputs["A"][:], inputs["dt_bias"][:] = -15.5, 0
    check(backend, inputs, dt_softplus=False)


@every_backend_and_dtype
@pytest.mark.parametrize("seqlen", [2, 5, 128])
def test_a_final_states_gradient_that_dwarfs_those_of_the_decays(backend, dtype, seqlen):
    """It reaches the last token undecayed, and every other term is under float64's precision beside that."""
    inputs = positive(with_output_gradients(sample(seqlen, dtype, nheads=8, headdim=16, dstate=32)), None)
    inputs["A"][:], inputs["dt"][:], inputs["dt_bias"][:] = -np.arange(28, 60, 4), 1, 0
    assert_gradients_match(run(ssd_backward, backend, inputs), inputs, is_ordinary=False)


def one_token_whose_decay_cancels():
    """Head 3's gradient is about 0.9, from 512 products of the initial state and the final one's gradient."""
    sizes = {"batch": 2, "seqlen": 1, "nheads": 4, "headdim": 64, "ngroups": 1, "dstate": 8}
    dtypes = dict.fromkeys("xBCz", FLOAT16) | dict.fromkeys(("dt", "A", "initial_state", "log_decay"), FLOAT32)
    return with_output_gradients(Scan("", sizes, dtypes, (4, 1), None, {"dt_softplus": True}, {}, (), 277).inputs, 277)


@every_backend
def test_a_decays_gradient_that_cancels_between_the_two_states(backend):
    check(backend, one_token_whose_decay_cancels())


def test_the_criterion_allows_those_states_the_rounding_of_x_and_no_coarser():
    inputs = one_token_whose_decay_cancels()
    want = expected_gradients(inputs, dt_softplus=True)["log_decay"]
    runs = noisy_scans(expected_gradients, inputs, {"dt_softplus": True})

    def judge(dtype):
        rounded = {name: inputs[name].astype(dtype) for name in ("initial_state", "dfinal_state")}
        got = expected_gradients(inputs | rounded, dt_softplus=True)["log_decay"]
        assert_meets_criterion(got, want, BOUNDS[FLOAT16].gradients, runs, "log_decay", 2)

    judge(FLOAT16)
    with pytest.raises(AssertionError, match="times what is allowed"):
        judge(BFLOAT16)


@every_backend_and_dtype
@pytest.mark.parametrize(("A", "seqlen"), [(0, 300), (-1e-4, 4096), (0.01, 200)])
def test_weak_decay_and_growth(backend, dtype, A, seqlen):
    inputs = sample(seqlen, dtype, nheads=4, headdim=8, dstate=16)
    inputs["A"][:], inputs["dt"][:], inputs["dt_bias"][:] = A, 1 if A > 0 else 0.05, 0
    check(backend, inputs, dt_softplus=False)


@every_backend
@pytest.mark.parametrize(("batch", "seqlen"), [(2, 0), (0, 5), (2, 63), (2, 64), (2, 65), (2, 127), (2, 128), (2, 129)])
def test_lengths(backend, batch, seqlen):
    check(backend, sample(seqlen, batch=batch, nheads=4, headdim=16))


@every_backend
@pytest.mark.parametrize(
    ("headdim", "dstate", "heads_per_group"), [(8, 16, 3), (24, 96, 7), (80, 256, 1), (136, 192, 2), (16, 64, 18)]
)
def test_sizes(backend, headdim, dstate, heads_per_group):
    check(backend, sample(140, nheads=2 * heads_per_group, ngroups=2, headdim=headdim, dstate=dstate))


@gpu_backends
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16])
@pytest.mark.parametrize(
    ("headdim", "dstate", "multiprocessors"), [(64, 128, 1), (80, 192, 1), (24, 72, 6), (8, 256, 12)]
)
def test_blocks_that_take_128_columns_of_dstate(backend, dtype, headdim, dstate, multiprocessors):
    """Only a call that fills the GPU gets them."""
    inputs = sample(300, dtype, nheads=7, ngroups=1, headdim=headdim, dstate=dstate)
    inputs["A"] /= 20
    with forced_schedule(multiprocessors, 0):
        check(backend, inputs)


@every_backend
@pytest.mark.parametrize("style", STYLES[1:])
def test_strides_change_no_bit(backend, style):
    inputs = with_output_gradients(sample(150, batch=2))
    plain, strided = (
        run(ssd_backward, backend, inputs, dict.fromkeys(inputs, s), dt_softplus=True) for s in ("dense", style)
    )
    for got, want in zip(strided, plain, strict=True):
        if want is not None:
            assert_same_bits(got, want)


@every_backend
def test_the_gradient_of_a_sum(backend):
    inputs = sample(150, nheads=4)
    check(backend, inputs | {"dy": np.broadcast_to(np.ones((), BFLOAT16), inputs["x"].shape)})


@every_backend
def test_dt_at_its_clip(backend):
    inputs = sample(200, nheads=4, headdim=16)
    inputs["dt"] = np.random.default_rng(0).choice([0.0, 0.0625, 0.1, 0.25, 1], inputs["dt"].shape).astype(BFLOAT16)
    inputs["dt_bias"][:] = 0
    gradients = check(backend, inputs, dt_softplus=False, dt_limit=(0.0625, 0.25))
    np.testing.assert_array_equal(gradients.dt == 0, (inputs["dt"] == 0) | (inputs["dt"] == 1))


@every_backend
@pytest.mark.parametrize("seqlen", [200, 2048])
def test_every_gradient(backend, seqlen):
    """A head's gradient of dt has one output for each token. Over 200 its L2 error is 1.1e-2, since they cancel."""
    inputs = sample(seqlen, nheads=8, headdim=16, dstate=32)
    inputs = with_output_gradients(inputs | {"z": inputs["x"][:, ::-1].copy()})
    gradients = run(ssd_backward, backend, inputs, dt_softplus=True)
    assert_gradients_match(gradients, inputs, dt_softplus=True)


@every_backend
@pytest.mark.parametrize("too_large", ["the state's gradient", "the sum of g . x over the heads"])
@pytest.mark.parametrize(("dstate", "multiprocessors"), [(64, 132), (256, 132), (192, 1)])
def test_a_loss_scale_that_every_true_gradient_can_take(backend, too_large, dstate, multiprocessors):
    inputs = sample(700, FLOAT16, nheads=4, dstate=dstate)
    del inputs["initial_state"], inputs["D"]
    dt, A, keys = (5e-4, -0.05, 1) if "state" in too_large else (1, -1, 1 / 64)
    inputs |= {name: inputs[name] * FLOAT16.type(keys) for name in "BC"}
    inputs |= {
        "dt": np.full(inputs["dt"].shape, dt, FLOAT32),
        "A": np.full(4, A, FLOAT32),
        "dt_bias": np.zeros(4, FLOAT32),
    }
    inputs = with_output_gradients(inputs, on_state=False)
    with forced_schedule(multiprocessors, 0):
        check(backend, inputs | {"dy": inputs["dy"] * FLOAT16.type(4096)}, dt_softplus=False)


@every_backend
def test_mixed_dtypes(backend):
    wide = sample(150, FLOAT32, nheads=4)
    check(
        backend,
        wide | {"x": wide["x"].astype(BFLOAT16), "A": wide["A"].astype(BFLOAT16), "D": wide["D"].astype(FLOAT16)},
    )


@every_backend
def test_thousands_of_tiny_sequences(backend):
    offsets = np.concatenate([[0], np.random.default_rng(4).integers(1, 4, 3000).cumsum()])
    check(backend, sample(offsets[-1], nheads=4, headdim=8, dstate=8, nseqs=3000) | {"cu_seqlens": offsets})


@every_backend
@pytest.mark.parametrize("poisoned", [1, 2, 4, 5])
@pytest.mark.parametrize("has_log_decay", [False, True])
def test_a_sequence_of_nan_reaches_no_other(backend, poisoned, has_log_decay):
    inputs = with_output_gradients(sample(430, nseqs=5, nheads=4, headdim=16) | {"cu_seqlens": OFFSETS})
    inputs["z"] = inputs["x"][:, ::-1].copy()
    inputs |= {"log_decay": log_decays(inputs["dt"].shape).astype(BFLOAT16)} if has_log_decay else {}
    clean = check(backend, inputs)
    start, stop = list(pairwise([*OFFSETS, 430]))[poisoned]
    for name in inputs.keys() & BY_TOKEN:
        inputs[name][:, start:stop] = np.nan
    for name in ("initial_state", "dfinal_state"):
        inputs[name][poisoned : poisoned + 1] = np.nan
    dirty, is_padding = run(ssd_backward, backend, inputs, dt_softplus=True), poisoned == 5
    for name, got, want in zip(clean._fields, dirty, clean, strict=True):
        if is_padding:
            np.testing.assert_array_equal(got, want)
        elif name in BY_TOKEN:
            assert_same_bits(*(np.delete(array, np.s_[start:stop], 1) for array in (got, want)))
        elif name == "initial_state":
            assert_same_bits(*(np.delete(array, poisoned, 0) for array in (got, want)))


@gpu_backends
@pytest.mark.parametrize("offsets", [[0, 500, 90, 600], [7, -5, 2**40, 3], [0, 600, 0, 600], [900, 800, 700, 601]])
def test_bad_offsets_on_the_gpu_write_nothing_out_of_bounds(backend, offsets):
    inputs = with_output_gradients(sample(600, nseqs=3) | {"cu_seqlens": np.array(offsets)})
    assert run(ssd_backward, backend, inputs, dt_softplus=True).x.shape == inputs["x"].shape  # `run` checks the guards


@every_backend
@pytest.mark.parametrize("name", ["dy", "dfinal_state"])
def test_a_gradient_of_the_wrong_shape(backend, name):
    inputs = with_output_gradients(sample(10))
    with pytest.raises(ArgumentError, match=f"{name} has shape"):
        run(ssd_backward, backend, inputs | {name: inputs[name][..., :8]})


@pytest.mark.hopper
@pytest.mark.parametrize("head_tiles", [1, 2])
@pytest.mark.parametrize(("handover", "multiprocessors"), [(STREAM_K, 4), (REPLAY, 24), (RESUME, 24)])
def test_every_way_across_a_cut(head_tiles, handover, multiprocessors):
    inputs = sample(700, batch=5 if handover == STREAM_K else 1, headdim=16)
    inputs["A"] /= 200  # the state must still matter many chunks later
    with forced_schedule(
        multiprocessors, lambda c: c.has_cuts and (c.bundling.head_tiles, c.schedule.handover) == (head_tiles, handover)
    ):
        check("hopper", inputs)


@every_backend
def test_a_clip_that_leaves_a_head_one_or_two_steps(backend):
    sizes = {"batch": 2, "seqlen": 39, "nheads": 4, "headdim": 48, "ngroups": 2, "dstate": 8}
    dtypes = dict.fromkeys(("x", "B", "C"), BFLOAT16) | dict.fromkeys(("dt", "A", "initial_state"), FLOAT32)
    options = {"dt_softplus": True, "dt_limit": (0.0211, 0.0803)}
    scan = Scan(backend, sizes, dtypes, (4,), None, options, styles={}, schedule=(2, 0), seed=1)
    gradients = check(backend, with_output_gradients(scan.inputs, scan.seed), **options)
    assert 0 < np.count_nonzero(gradients.dt) < 8


@both_devices
def test_a_gradient_that_is_subnormal_in_float16(backend):
    sizes = {"batch": 2, "seqlen": 28, "nheads": 8, "headdim": 56, "ngroups": 2, "dstate": 64}
    dtypes = dict.fromkeys(("x", "A", "B", "C", "z"), FLOAT32) | dict.fromkeys(("dt", "initial_state"), FLOAT16)
    scan = Scan(backend, sizes, dtypes, (8, 1), None, {"dt_softplus": True}, styles={}, schedule=(2, 0), seed=3033)
    gradients = check(backend, with_output_gradients(scan.inputs, scan.seed))
    assert 0 < abs(gradients.initial_state[:, 1]).max() < np.finfo(FLOAT16).tiny
