"""The mixer against its three parts, called one by one.

These round where it does, so no input is unlucky. Only with documents does its backward cut y into other chunks than
`ssd`, and so round it differently.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssdnumba import mixer, mixer_backward
from ssdnumba.accuracy import MIXER_BOUNDS, worst_error
from ssdnumba.dtypes import BFLOAT16, FLOAT16
from tests.criterion import assert_meets_criterion
from tests.harness import every_backend, in_float64, run
from tests.ops.mixer.parts import assert_gradients_match, assert_results_match, by_parts, noisy_mixers
from tests.ops.mixer.test_mixer import calls, cotangents, sample
from tests.ops.scan.strategies import float_types


def check(backend, inputs, styles, options):
    results = run(mixer, backend, inputs, styles, **options)
    weights = cotangents(results, [result.dtype for result in results])
    found = *results, *run(mixer_backward, backend, inputs | weights, styles, **options)
    bound, given = MIXER_BOUNDS[inputs["zxbcdt"].dtype].outputs, inputs | weights
    for got, (name, want) in zip(found, by_parts(backend, given, **options).items(), strict=True):
        assert (got is None) == (want is None)
        if got is not None and not (error := worst_error(got, want.astype(np.float64), None)) <= bound:
            assert "seq_idx" in inputs, f"{name}: an L2 error of {error:.2e}"
            exact = by_parts("cpu", in_float64(given), **options)[name]
            assert_meets_criterion(got, exact, bound, noisy_mixers(given, options), name)


@every_backend
@given(st.data())
def test_it_gives_what_its_parts_give(backend, data):
    check(backend, *data.draw(calls(float_types(backend))))


@every_backend
@pytest.mark.parametrize(
    ("sizes", "seed", "group_size", "activation"),
    [
        pytest.param((180, 1, 9, 16, 1, 16, BFLOAT16), 0, None, "silu", id="the gradient of A cancels"),
        pytest.param((139, 1, 24, 24, 1, 64, FLOAT16), 51, 72, None, id="a group's y cancels"),
    ],
)
def test_inputs_that_miss_a_plain_l2_bound(backend, sizes, seed, group_size, activation):
    options = {"headdim": sizes[3], "ngroups": 1, "group_size": group_size, "activation": activation}
    inputs, options = sample(*sizes, width=2, seed=seed), options | {"norm_before_gate": False}
    check(backend, inputs, {}, options)
    assert_results_match(results := run(mixer, backend, inputs, **options), inputs, **options)
    inputs |= cotangents(results, [result.dtype for result in results])
    assert_gradients_match(run(mixer_backward, backend, inputs, **options), inputs, **options)


@every_backend
def test_documents_whose_gradient_of_A_cancels(backend):
    inputs = sample(135, 1, 9, 64, 1, 64, width=3, seed=46) | {"seq_idx": np.repeat([[0, 1, 0]], [1, 26, 108], 1)}
    check(backend, inputs | {"conv_bias": inputs["conv_bias"].astype(np.float32)}, {}, {"headdim": 64})


@pytest.mark.parametrize("name", ["zxbcdt", "conv_weight", "A", "D", "dt_bias", "norm_weight"])
def test_the_criterion_catches_a_gradient_that_is_3_percent_too_large(name):
    inputs, options = sample(200, batch=2, nheads=24), {"headdim": 16, "ngroups": 2}
    inputs["dy"] = cotangents(mixer(**inputs, **options), [BFLOAT16] * 3)["dy"]
    gradients = mixer_backward(**inputs, **options)
    assert_gradients_match(gradients, inputs, **options)
    wrong = (1.03 * getattr(gradients, name)).astype(inputs[name].dtype)
    with pytest.raises(AssertionError, match=f"{name}: an L2 error"):
        assert_gradients_match(gradients._replace(**{name: wrong}), inputs, **options)
