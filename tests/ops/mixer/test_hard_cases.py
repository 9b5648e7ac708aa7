"""The scan's kinds of hard input, through the convolution and the norm too."""

from unittest import mock

import numpy as np
import pytest
import torch

import ssdnumba
from benchmarks import oracle
from ssdnumba import mixer, mixer_backward, mixer_step, reference
from ssdnumba.accuracy import MIXER_BOUNDS, worst_error
from ssdnumba.dtypes import BFLOAT16, FLOAT32
from tests.every_call import call_of, results_of
from tests.harness import assert_same_bits, both_devices, every_backend, gpu_backends, in_float64, run
from tests.ops.mixer.parts import assert_gradients_match, assert_results_match
from tests.ops.mixer.test_mixer import SIZES, STATES, sample
from tests.torch_inputs import assert_equal, device_of

SMALL = {"nheads": 1, "headdim": 8, "ngroups": 1, "dstate": 8}
OF_SMALL = {"headdim": 8}


def with_dy(inputs, headdim):
    shape = *inputs["zxbcdt"].shape[:2], len(inputs["A"]) * headdim
    return inputs | {"dy": np.random.default_rng(2).standard_normal(shape).astype(inputs["zxbcdt"].dtype)}


def check(backend, inputs, **options):
    assert_results_match(results := run(mixer, backend, inputs, **options), inputs, **options)
    inputs = with_dy(inputs, options["headdim"])
    assert_gradients_match(run(mixer_backward, backend, inputs, **options), inputs, **options)
    return results


@every_backend
@pytest.mark.parametrize(("batch", "seqlen"), [(2, 0), (0, 5), (0, 0)])
def test_empty_input_returns_the_initial_states(backend, batch, seqlen):
    inputs = sample(seqlen, batch, nseqs=batch)
    for got, name in zip(check(backend, inputs, **SIZES)[1:], STATES, strict=True):
        assert_same_bits(got, inputs[name])


@both_devices
@pytest.mark.parametrize("seqlen", [1, 63, 64, 65, 127, 129])
def test_lengths(backend, seqlen):
    check(backend, sample(seqlen, batch=2, dtype=FLOAT32, nseqs=2), **SIZES)


@both_devices
@pytest.mark.parametrize(
    ("headdim", "dstate", "heads_per_group"),
    [(1, 96, 7), (8, 256, 3), (24, 1, 3), (80, 16, 7), (512, 16, 1), (640, 1, 1)],
)
def test_sizes(backend, headdim, dstate, heads_per_group):
    check(backend, sample(70, 1, 2 * heads_per_group, headdim, 2, dstate, FLOAT32), headdim=headdim, ngroups=2)


@both_devices
@pytest.mark.parametrize(("A", "dt"), [(-16, (24, 26)), (0, (-4, -2)), (0.01, (0, 1)), (-1, (-100, 100))], ids=str)
def test_decays_and_step_sizes(backend, A, dt):
    """With one ordinary token in 20."""
    inputs, random = sample(200, dtype=FLOAT32), np.random.default_rng(3)
    inputs["A"][:], inputs["dt_bias"][:] = A, 0
    inputs["zxbcdt"][..., -4:] = np.where(random.random((200, 4)) < 0.05, -4, random.uniform(*dt, (200, 4)))
    check(backend, inputs, **SIZES)


def test_a_group_that_nearly_cancels_magnifies_only_the_rounding_of_the_convolution():
    """With no skip, the norm divides by a y near 0 at one token."""
    inputs, sizes = with_dy(sample(130, nheads=9, ngroups=3, seed=335), 16), {"headdim": 16, "ngroups": 3}
    inputs["D"][:] = 0
    got, exact = (mixer_backward(**each, **sizes).conv_weight for each in (inputs, in_float64(inputs)))
    assert worst_error(got, exact, None) > 0.4

    tensors = {name: torch.from_numpy(array) for name, array in in_float64(inputs).items()}
    weight, convolve = tensors["conv_weight"].requires_grad_(), oracle.conv1d

    def rounded(*arguments):
        result = convolve(*arguments)
        return result + (result.bfloat16() - result).detach()

    with mock.patch.object(oracle, "conv1d", rounded):
        (want,) = torch.autograd.grad(oracle.mixer(tensors, **sizes), weight, tensors["dy"])
    assert worst_error(got, want.numpy(), None) <= MIXER_BOUNDS[BFLOAT16].gradients


@every_backend
def test_mixed_dtypes(backend):
    wide = sample(300, nheads=16, dtype=FLOAT32, nseqs=1)
    check(backend, wide | {name: wide[name].astype(BFLOAT16) for name in ("zxbcdt", "A", "D", "dt_bias")}, **SIZES)


@every_backend
@pytest.mark.parametrize("lengths", [[5, 65, 1, 0, 129], np.arange(3000) % 3 + 1], ids=["ragged", "3000 tiny"])
def test_packing(backend, lengths):
    inputs = sample(sum(lengths), nheads=8, headdim=8, dstate=8, nseqs=len(lengths))
    check(backend, inputs | {"cu_seqlens": np.cumsum([0, *lengths])}, headdim=8, ngroups=2)


@every_backend
def test_a_sequence_of_nan_and_the_padding_reach_no_other(backend):
    clean = with_dy(sample(210, nseqs=3), SIZES["headdim"]) | {"cu_seqlens": np.array([0, 70, 135, 200])}
    spoilt = {name: array.copy() for name, array in clean.items()}
    for name in ("zxbcdt", "dy"):
        spoilt[name][:, 70:135] = spoilt[name][:, 200:] = np.nan

    def of_the_others(inputs):
        y, *states = run(mixer, backend, {name: array for name, array in inputs.items() if name != "dy"}, **SIZES)
        gradients = run(mixer_backward, backend, inputs, **SIZES)
        by_token = [np.delete(each, np.s_[70:135], 1) for each in (y, gradients.zxbcdt)]
        return by_token + [each[::2] for each in (*states, *gradients[-2:])]

    for got, want in zip(of_the_others(spoilt), of_the_others(clean), strict=True):
        assert_same_bits(got, want)


@gpu_backends
@pytest.mark.parametrize("offsets", [[0, 150, 90, 200], [7, -5, 2**40, 3], [900, 800, 700, 201]])
def test_bad_values_on_the_gpu_do_no_harm(backend, offsets):
    inputs, bad = sample(200, nseqs=4), {"cu_seqlens": np.array(offsets), "state_indices": np.array([1, 4, 2**33])}
    before = [inputs[name].copy() for name in STATES]
    pools = {name.replace("initial", "final"): inputs[name] for name in STATES}
    run(mixer, backend, inputs | pools | bad | {"initial_state_indices": np.array([77, 0, 1])}, **SIZES)
    weights = {name: array for name, array in inputs.items() if name not in STATES}
    run(mixer_backward, backend, with_dy(weights, SIZES["headdim"]) | {"cu_seqlens": bad["cu_seqlens"]}, **SIZES)
    step = {"zxbcdt": inputs["zxbcdt"][0, :3], "state_indices": bad["state_indices"]}
    run(mixer_step, backend, weights | step | {name.removeprefix("initial_"): inputs[name] for name in STATES}, **SIZES)
    for name, pool in zip(STATES, before, strict=True):
        assert_same_bits(inputs[name][[0, 2, 3]], pool[[0, 2, 3]])


@every_backend
def test_a_batch_past_the_grid_limit(backend):
    few = sample(3, batch=16, **SMALL)
    many = few | {"zxbcdt": np.concatenate([few["zxbcdt"]] * 4096)}
    for small, large in zip(*(run(mixer, backend, inputs, **OF_SMALL) for inputs in (few, many)), strict=True):
        assert_same_bits(np.concatenate([small] * 4096), large)


@every_backend
def test_a_million_tokens(backend):
    inputs = sample(2**20, **SMALL)
    inputs["A"][:], inputs["dt_bias"][:] = -8, -3  # the decay forgets all but the last few hundred tokens
    y, *states = run(mixer, backend, inputs, **OF_SMALL)
    want_y, *want_states = reference.mixer(**inputs | {"zxbcdt": inputs["zxbcdt"][:, -2000:]}, **OF_SMALL)
    for got, want in zip((y[:, -1000:], *states), (want_y[:, -1000:], *want_states), strict=True):
        assert worst_error(got, want, None) <= MIXER_BOUNDS[BFLOAT16].outputs


def spread_out(tensor, axis):
    """The same values, over more than 2^32 elements. The memory between them is never touched."""
    strides = list(tensor.stride())
    strides[axis] = (2**32 // (tensor.shape[axis] - 1) + 8) & -8
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


LAYER = [getattr(ssdnumba, name + way) for name in ("conv1d", "rmsnorm", "mixer") for way in ("", "_backward")]


def assert_alike(function, arguments, **changed):
    """Other strides may change the order of a sum, and so the last bit."""
    for got, want in zip(results_of(function, arguments | changed), results_of(function, arguments), strict=True):
        torch.testing.assert_close(got, want, rtol=2**-7, atol=2**-7 * float(want.abs().mean()))


@both_devices
def test_addresses_past_32_bits(backend):
    for function in LAYER:  # in one process, since each takes 8 GiB of a GPU
        arguments = call_of(function, device_of(backend))
        name = "zxbcdt" if "zxbcdt" in arguments else "x"
        assert_alike(function, arguments, **{name: spread_out(arguments[name], arguments[name].ndim - 2)})


@both_devices
def test_the_last_row_of_a_convolutions_pool_past_31_bits(backend):
    prefill, step = (call_of(function, device_of(backend)) for function in (ssdnumba.conv1d, ssdnumba.conv1d_step))
    small = step.pop("state")
    pool = small.new_empty(2**31 // small[0].numel() + 3, *small.shape[1:])
    rows = {"state_indices": [len(pool) - 2, len(pool) - 1]}
    pool[-2:] = small

    def serve(pool, **rows):
        y, _ = ssdnumba.conv1d(**prefill, initial_state=pool, final_state=pool, **rows)
        return y, ssdnumba.conv1d_step(pool, **step, **rows), pool[-2:]

    assert_equal(serve(pool, **rows), serve(small))


@both_devices
@pytest.mark.parametrize("function", LAYER[1::2], ids=lambda function: function.__name__)
def test_the_gradient_of_a_sum(backend, function):
    arguments = call_of(function, device_of(backend))
    ones = arguments["dy"].fill_(1)
    assert_alike(function, arguments, dy=ones.new_ones(()).expand_as(ones))
