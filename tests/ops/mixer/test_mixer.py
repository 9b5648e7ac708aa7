"""The mixer against the reference. Its gradients go by the CPU's float64, which goes by differences."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssdnumba import ArgumentError, explain, mixer, mixer_backward, mixer_step, reference
from ssdnumba.accuracy import MIXER_BOUNDS, worst_error
from ssdnumba.cli.devices import to_gpu
from ssdnumba.dtypes import BFLOAT16, FLOAT32, FLOAT64, GPU_FLOATS
from ssdnumba.layout import Layout, dense_strides
from ssdnumba.ops.mixer.plan import MIXER, MIXER_BACKWARD
from ssdnumba.plan.operation import HOPPER
from ssdnumba.runtime.driver import Gpu
from ssdnumba.samples import mixer_inputs
from tests.harness import STYLES, assert_is_the_derivative, assert_same_bits, every_backend, in_float64, run
from tests.ops.mixer.parts import assert_gradients_match, assert_results_match
from tests.ops.scan.strategies import float_types, labels
from tests.ops.scan.test_plans import precompiled

SIZES = {"headdim": 16, "ngroups": 2}
STATES = "initial_conv_state", "initial_state"


def sample(seqlen, batch=1, nheads=4, headdim=16, ngroups=2, dstate=16, dtype=BFLOAT16, nseqs=None, **more):
    inputs, random = (
        mixer_inputs(batch, seqlen, nheads, headdim, ngroups, dstate, dtype, **more),
        np.random.default_rng(1),
    )
    if nseqs is not None:
        channels, width = inputs["conv_weight"].shape
        inputs["initial_conv_state"] = random.standard_normal((nseqs, channels, width - 1)).astype(dtype)
        inputs["initial_state"] = random.standard_normal((nseqs, nheads, headdim, dstate), FLOAT32)
    return inputs


@st.composite
def calls(draw, dtypes):
    """With enough independent values for the bounds on L2 errors."""
    lengths = draw(st.none() | st.lists(st.sampled_from([0, 1, 2, 64, 65]), max_size=3).map(lambda more: [130, *more]))
    seqlen = draw(st.integers(128, 200)) if lengths is None else sum(lengths) + draw(st.sampled_from([0, 9]))
    batch = draw(st.integers(1, 2)) if lengths is None else 1
    options = {"headdim": draw(st.sampled_from([16, 24, 64])), "ngroups": draw(st.sampled_from([1, 3]))}
    inputs = sample(
        seqlen, batch, draw(st.sampled_from([9, 24])), **options, dstate=draw(st.sampled_from([16, 64])),
        dtype=draw(st.sampled_from(list(dtypes))), nseqs=draw(st.sampled_from([None, len(lengths or [0] * batch)])),
        width=draw(st.integers(2, 4)), seed=draw(st.integers(0, 99)),
    )  # fmt: skip
    for name in draw(st.sets(st.sampled_from(["norm_weight", "D"]))):
        del inputs[name]
    if draw(st.booleans()):
        inputs["conv_bias"] = inputs["conv_bias"].astype(FLOAT32)
    if lengths is not None:
        inputs["cu_seqlens"] = np.cumsum([0, *lengths])
    elif draw(st.booleans()):
        inputs["seq_idx"] = draw(labels(batch, seqlen))
    if draw(st.integers(0, 3)) == 0:
        inputs["mask"] = np.random.default_rng(3).choice([0, 0.5, 1, 1], (batch, seqlen)).astype(FLOAT32)
    options |= {
        "group_size": draw(st.sampled_from([None, 3 * options["headdim"]])),
        "norm_before_gate": draw(st.booleans()),
    }
    options["activation"] = draw(st.sampled_from(["silu", None]))
    inputs = in_float64(inputs) if inputs["zxbcdt"].dtype == FLOAT64 else inputs
    return inputs, {name: draw(st.sampled_from(STYLES)) for name in ("zxbcdt", "dy")}, options


def cotangents(results, dtypes):
    random, names = np.random.default_rng(2), ("dy", "dfinal_conv_state", "dfinal_state")
    return {
        n: random.standard_normal(r.shape).astype(dtype) for n, r, dtype in zip(names, results, dtypes, strict=True)
    }


@every_backend
@given(st.data())
def test_results_and_gradients(backend, data):
    inputs, styles, options = data.draw(calls(float_types(backend)))
    assert_results_match(results := run(mixer, backend, inputs, styles, **options), inputs, **options)
    weights = cotangents(results, [result.dtype for result in results])
    inputs = inputs | (weights if data.draw(st.booleans()) else {"dy": weights["dy"]})
    assert_gradients_match(run(mixer_backward, backend, inputs, styles, **options), inputs, **options)


@settings(max_examples=6)
@given(calls([FLOAT64]))
def test_the_gradients_in_float64_are_the_derivative(call):
    inputs, options = call[0], call[2]
    weights = cotangents(mixer(**inputs, **options), [FLOAT64] * 3)
    assert_is_the_derivative(
        mixer_backward(**inputs, **weights, **options), reference.mixer, inputs, weights.values(), **options
    )


@every_backend
@pytest.mark.parametrize("normalises", [False, True])
def test_a_server_with_pools_recycled_rows_and_padding(backend, normalises):
    inputs = sample(40, batch=2, nseqs=4)
    if not normalises:
        del inputs["norm_weight"]
    rows, conv_pool, pool = inputs.pop("zxbcdt"), *(inputs.pop(name) for name in STATES)
    conv_pool[:], pool[:], padding = np.nan, np.nan, np.full_like(rows[0, :2], np.nan)
    prompts = {
        "zxbcdt": np.concatenate([rows[0, :36], padding, rows[1, :1], padding])[None],
        "cu_seqlens": np.array([0, 36, 38, 39]),
    }
    prompts |= {"state_indices": np.array([3, -1, 1]), "initial_state_indices": np.array([-1, -1, -1])}
    pools = {"initial_conv_state": conv_pool, "final_conv_state": conv_pool, "initial_state": pool, "final_state": pool}
    y = run(mixer, backend, inputs | prompts | pools, **SIZES)[0][0]
    assert not y[[36, 37, 39, 40]].any()
    first, second = [*y[:36]], [y[38]]
    for token in range(4):
        step = {
            "zxbcdt": np.stack([rows[1, 1 + token], padding[0], rows[0, 36 + token]]),
            "state_indices": np.array([1, -1, 3]),
        }
        y = run(mixer_step, backend, inputs | step | {"conv_state": conv_pool, "state": pool}, **SIZES)
        assert not y[1].any()
        first, second = [*first, y[2]], [*second, y[0]]
    want = reference.mixer(rows, **inputs, **SIZES)[0]
    for got, expected in ((first[:36], want[0, :36]), (first[36:], want[0, 36:]), (second, want[1, :5])):
        assert worst_error(np.stack(got), expected, None) <= MIXER_BOUNDS[BFLOAT16].outputs
    assert np.isnan(pool[[0, 2]]).all()
    assert np.isnan(conv_pool[[0, 2]].astype(FLOAT32)).all()


@every_backend
def test_the_same_bits_each_time(backend):
    inputs = sample(700, batch=2)
    inputs["dy"] = inputs["zxbcdt"][..., :64].copy()
    for first, second in zip(*(run(mixer_backward, backend, inputs, **SIZES)[:7] for _ in range(2)), strict=True):
        assert_same_bits(first, second)


@settings(max_examples=300)
@given(
    calls(GPU_FLOATS), st.sampled_from([1, 20, 100, 9000]), st.sampled_from([None, "portable"]),
    st.sampled_from([HOPPER, (8, 0)]), st.booleans(),
)  # fmt: skip
def test_precompile_has_every_kernel(call, seqlen, backend, capability, is_sliced):
    inputs, _, options = call
    dtype, (channels, width), nheads = inputs["zxbcdt"].dtype, inputs["conv_weight"].shape, len(inputs["A"])
    batch, inner = len(inputs["zxbcdt"]), nheads * options["headdim"]
    shapes = {name: array.shape for name, array in inputs.items()}
    shapes |= {name: (batch, seqlen, *shapes[name][2:]) for name in shapes.keys() & {"zxbcdt", "seq_idx", "mask"}}
    built = precompiled(dtype, options["headdim"], (channels - inner) // 2 // options["ngroups"], capability, width)
    for operation, more in ((MIXER, {}), (MIXER.saving, {}), (MIXER_BACKWARD, {"dy": (batch, seqlen, inner)})):
        layouts = {
            name: Layout(shape, dense_strides(shape), inputs.get(name, inputs["zxbcdt"]).dtype, 0, 0, True)
            for name, shape in (shapes | more).items()
        }
        if is_sliced:
            layouts["zxbcdt"] = layouts["zxbcdt"]._replace(
                strides=dense_strides((batch, seqlen + 1, shapes["zxbcdt"][2]))
            )
        read = operation.spec.read_options(options | {"backend": backend})
        assert not set(operation.plan(layouts, read, Gpu("any", capability, 132)).kernels) - built


@pytest.mark.hopper
@pytest.mark.parametrize("nheads", [8, 3])
def test_no_row_is_copied(nheads):
    inputs = {
        name: to_gpu(array) for name, array in sample(64, nheads=nheads, headdim=64, ngroups=1, dstate=64).items()
    }
    assert "copy of" not in str(explain(mixer, **inputs, headdim=64))


@every_backend
@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"zxbcdt": (1, 5, 197)}, {}, "zxbcdt has rows of 197"),
        ({"norm_weight": (63,)}, {}, "norm_weight"),
        ({"initial_conv_state": (1, 128, 2)}, {}, "initial_conv_state"),
        ({}, {"group_size": 5}, "group_size"),
        ({}, {"headdim": 32}, "conv_weight"),
        ({}, {"ngroups": 8}, "groups"),
    ],
)
def test_an_error_names_the_argument_and_nothing_is_written(backend, change, options, message):
    written = {"out": (1, 5, 64), "final_conv_state": (1, 128, 3)}
    changed = {name: np.ones(shape, BFLOAT16) for name, shape in (change | written).items()}
    with pytest.raises(ArgumentError, match=message):
        run(mixer, backend, sample(5) | changed, **SIZES | options)
