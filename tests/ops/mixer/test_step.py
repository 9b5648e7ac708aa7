"""`mixer_step` without a buffer, which is one launch on a GPU, and a layer's parameters as it stores them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.cases import Case
from ssdnumba import ArgumentError, mixer, mixer_backward, mixer_flush, mixer_step, reference, step_buffer
from ssdnumba.accuracy import MIXER_BOUNDS
from ssdnumba.dtypes import BFLOAT16, FLOAT32, GPU_FLOATS
from ssdnumba.layout import Layout, dense_strides
from ssdnumba.ops.decode.kernels.config import LayerStep
from ssdnumba.ops.mixer.plan import MIXER_STEP
from tests.criterion import assert_meets_criterion
from tests.harness import STYLES, assert_rounded_once, assert_same_bits, both_devices, every_backend, in_float64, run
from tests.ops.mixer.parts import noisy_mixers
from tests.ops.mixer.test_mixer import SIZES, sample
from tests.ops.scan.test_plans import A100, H100, precompiled
from tests.torch_inputs import in_green_context, keep_gpu_busy


def as_stored(inputs):
    return inputs | {"A": np.log(-inputs["A"]), "conv_weight": inputs["conv_weight"][:, None]}


def step_of(dtype=BFLOAT16, state_dtype=FLOAT32, spare=0, pool=4, **sizes):
    """`spare` is how much longer the convolution's state is than it need be."""
    inputs = sample(1, dtype=dtype, nseqs=pool, **sizes)
    conv_state = inputs.pop("initial_conv_state")
    inputs["conv_state"] = np.concatenate([-conv_state[..., :1].repeat(spare, 2), conv_state], 2)
    inputs["state"] = inputs.pop("initial_state").astype(state_dtype)
    return inputs


@st.composite
def steps(draw):
    ngroups, batch = draw(st.sampled_from([1, 2, 6])), draw(st.integers(1, 3))
    options = {"headdim": draw(st.sampled_from([64, 8, 24, 80, 12])), "ngroups": ngroups}
    nheads, dtype = ngroups * draw(st.sampled_from([1, 3, 10])), draw(st.sampled_from(list(GPU_FLOATS)))
    rows = draw(st.none() | st.permutations([-1, 0, 1, 2, 3]).map(lambda each: np.array(each[:batch])))
    inputs = step_of(
        dtype, draw(st.sampled_from([FLOAT32, dtype])), draw(st.sampled_from([0, 1, 4])), batch if rows is None else 4,
        batch=batch, nheads=nheads, **options, dstate=draw(st.sampled_from([128, 16, 64, 200, 256, 264])),
        width=draw(st.sampled_from([4, 4, 2, 3])), seed=draw(st.integers(0, 99)),
    )  # fmt: skip
    if draw(st.booleans()):
        inputs["D"] = np.random.default_rng(4).standard_normal((nheads, options["headdim"])).astype(dtype)
    for name in draw(st.sets(st.sampled_from(["norm_weight", "D", "dt_bias"]))):
        del inputs[name]
    inner = nheads * options["headdim"]
    options["group_size"] = draw(st.sampled_from([None, None, inner, inner // 2, 4]))
    options |= {"norm_before_gate": draw(st.booleans()), "activation": draw(st.sampled_from(["silu", None]))}
    styles = {name: draw(st.sampled_from(STYLES)) for name in ("zxbcdt", "conv_state", "conv_weight")}
    return inputs | ({} if rows is None else {"state_indices": rows}), styles, options


def check(backend, inputs, styles, options, is_as_stored=False):
    before = {name: array.copy() for name, array in inputs.items()}
    given = as_stored(inputs) if is_as_stored else inputs | {"zxbcdt": inputs["zxbcdt"][:, 0]}
    y = run(mixer_step, backend, given, styles, **options, A_is_log=is_as_stored)
    assert y.shape[:-1] == given["zxbcdt"].shape[:-1]
    rows = before.pop("state_indices", np.arange(len(y)))
    real, conv_states, states = rows[rows >= 0], before.pop("conv_state"), before.pop("state")
    whole = before | {"zxbcdt": before["zxbcdt"][rows >= 0]}
    whole |= {"initial_conv_state": conv_states[real], "initial_state": states[real]}
    assert not y[rows < 0].any()
    if len(real):
        want_y, _, want_state = reference.mixer(**whole, **options)
        runs, bound = noisy_mixers(whole, options), MIXER_BOUNDS[y.dtype].outputs
        assert_meets_criterion(y[rows >= 0].reshape(want_y.shape), want_y, bound, runs, "y")
        assert_meets_criterion(inputs["state"][real], want_state, bound, runs, "final_state")
        xBC = whole["zxbcdt"][:, 0, y.shape[-1] : -len(whole["A"]), None]
        conv_states[real] = np.concatenate([conv_states[real, :, 1:], xBC], 2)
        states[real] = inputs["state"][real]
    assert_same_bits(inputs["conv_state"], conv_states)
    assert_same_bits(inputs["state"], states)


@both_devices
@given(steps(), st.booleans())
def test_one_token_against_the_reference(backend, step, is_as_stored):
    check(backend, *step, is_as_stored)


REAL_SIZES = [(32, 1, 64, 128), (80, 1, 64, 128), (128, 8, 64, 128), (128, 8, 80, 128), (24, 1, 128, 256)]


@both_devices
@pytest.mark.parametrize(("nheads", "ngroups", "headdim", "dstate"), REAL_SIZES)
@pytest.mark.parametrize("is_one_norm", [False, True])
def test_real_sizes_are_one_launch(backend, nheads, ngroups, headdim, dstate, is_one_norm):
    options = {"headdim": headdim, "ngroups": ngroups}
    inputs = step_of(batch=2, pool=2, spare=1, nheads=nheads, dstate=dstate, **options)
    options["group_size"] = nheads * headdim if is_one_norm else None
    assert [type(kernel) for kernel in kernels_of(as_stored(inputs), options | {"A_is_log": True})] == [LayerStep]
    check(backend, inputs, {}, options, is_as_stored=True)


def kernels_of(inputs, options, gpu=H100):
    layouts = {name: Layout(a.shape, dense_strides(a.shape), a.dtype, 0, 0, True) for name, a in inputs.items()}
    return MIXER_STEP.plan(layouts, MIXER_STEP.spec.read_options(options), gpu).kernels


@pytest.mark.parametrize("gpu", [H100, A100], ids=["H100", "A100"])
@pytest.mark.parametrize("state_dtype", [FLOAT32, BFLOAT16], ids=str)
@pytest.mark.parametrize("group_size", [None, 8])
def test_precompile_has_its_kernels(gpu, state_dtype, group_size):
    inputs = step_of(state_dtype=state_dtype, batch=4, headdim=64, dstate=128)
    found = kernels_of(inputs, {"headdim": 64, "ngroups": 2, "group_size": group_size, "A_is_log": True}, gpu)
    assert set(found) <= precompiled(BFLOAT16, 64, 128, gpu.capability)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 40])
@pytest.mark.parametrize("has_few_multiprocessors", [False, True])
def test_steps_in_one_workspace_take_no_earlier_letter(batch, has_few_multiprocessors):
    """Back to back, as against each in fresh memory."""
    given = Case("test", batch, 200, 32).mixer_inputs(0)
    zxbcdt = given.pop("zxbcdt")

    def steps(between):
        states = zxbcdt.new_zeros(batch, len(given["conv_weight"]), 3), torch.zeros(batch, 32, 64, 128, device="cuda")
        return torch.stack([(between(), mixer_step(*states, row, **given, headdim=64))[1] for row in zxbcdt.unbind(1)])

    scratch = []
    want = steps(lambda: scratch.append(torch.zeros(batch * 16896, dtype=torch.uint8, device="cuda")))
    if has_few_multiprocessors:
        with in_green_context():
            got = steps(lambda: None)
    else:
        keep_gpu_busy()
        got = steps(lambda: None)
    assert torch.equal(got, want)


@both_devices
def test_two_tokens_need_a_buffer(backend):
    inputs = step_of(batch=4)
    with pytest.raises(ArgumentError, match="2 tokens in each row, so buffer is needed"):
        run(mixer_step, backend, inputs | {"zxbcdt": inputs["zxbcdt"].repeat(2, 1)}, **SIZES)


@every_backend
def test_the_mixer_and_its_gradients_with_parameters_as_stored(backend):
    inputs = sample(150, batch=2, dtype=FLOAT32 if backend == "portable" else BFLOAT16)
    stored = as_stored(inputs)
    inputs["A"] = (-np.exp(stored["A"].astype(np.float64))).astype(FLOAT32)
    y, bounds = run(mixer, backend, stored, **SIZES, A_is_log=True)[0], MIXER_BOUNDS[inputs["zxbcdt"].dtype]
    want = reference.mixer(**stored, **SIZES, A_is_log=True)[0]
    assert_meets_criterion(y, want, bounds.outputs, noisy_mixers(inputs, SIZES), "y")
    got = run(mixer_backward, backend, stored | {"dy": y}, **SIZES, A_is_log=True)
    plain = run(mixer_backward, backend, inputs | {"dy": y}, **SIZES)
    for found, expected in ((got.A, plain.A * inputs["A"]), (got.conv_weight, plain.conv_weight[:, None])):
        assert found.shape == expected.shape
        assert np.linalg.norm((found - expected).astype(float)) <= bounds.outputs * np.linalg.norm(
            expected.astype(float)
        )


def test_a_buffered_step_and_its_flush_with_A_log():
    inputs = in_float64(step_of(batch=4))
    stored = {name: array.copy() for name, array in as_stored(inputs).items()}
    buffer = step_buffer(stored["state"], 2, "float64")
    assert_rounded_once(mixer_step(**stored, **SIZES, buffer=buffer, A_is_log=True), mixer_step(**inputs, **SIZES))
    mixer_flush(stored["conv_state"], stored["state"], buffer, stored["A"], A_is_log=True)
    assert_rounded_once(stored["state"], inputs["state"])
