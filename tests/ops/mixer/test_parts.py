"""The mixer against its three parts, called one by one. These round where it does, so no input is unlucky."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssdnumba import conv1d, conv1d_backward, mixer, mixer_backward, rmsnorm, rmsnorm_backward, ssd, ssd_backward
from ssdnumba.accuracy import MIXER_BOUNDS, worst_error
from ssdnumba.dtypes import BFLOAT16, FLOAT16
from tests.harness import every_backend, run
from tests.ops.mixer.test_mixer import calls, cotangents, sample
from tests.ops.scan.strategies import float_types


def part(function, backend, tensors, more=None, **options):
    given = {name: each for name, each in (tensors | (more or {})).items() if each is not None}
    return run(function, backend, given, **options)


def by_parts(backend, inputs, weights, headdim, ngroups, group_size, norm_before_gate, activation):
    """The three results, then the gradients."""
    get, nheads, (batch, seqlen, _) = inputs.get, len(inputs["A"]), inputs["zxbcdt"].shape
    inner, has_norm = nheads * headdim, "norm_weight" in inputs
    z, xBC, dt = np.split(inputs["zxbcdt"], [inner, -nheads], 2)
    flat, by_head = (partial(np.reshape, shape=(batch, seqlen, *axes)) for axes in ([-1], [nheads, headdim]))

    of_conv = {"x": xBC, "weight": get("conv_weight"), "bias": get("conv_bias"), "cu_seqlens": get("cu_seqlens")}
    of_conv["initial_state"] = get("initial_conv_state")
    convolved, conv_state = part(conv1d, backend, of_conv, activation=activation)
    x, BC = np.split(convolved, [inner], 2)
    B, C = np.moveaxis(BC.reshape(batch, seqlen, 2, ngroups, -1), 2, 0)
    of_scan = {name: get(name) for name in ("A", "D", "dt_bias", "initial_state", "cu_seqlens")}
    of_scan |= {"x": by_head(x), "dt": dt, "B": B, "C": C, "z": None if has_norm else by_head(z)}
    y, state = part(ssd, backend, of_scan, dt_softplus=True)
    y, dy, dnorm_weight = flat(y), weights["dy"], None
    if has_norm:
        of_norm = {"x": y, "z": z, "weight": get("norm_weight")}
        options = {"group_size": group_size or inner // ngroups, "norm_before_gate": norm_before_gate}
        y = part(rmsnorm, backend, of_norm, **options)
        dy, dnorm_weight, _, dz = part(rmsnorm_backward, backend, of_norm, {"dy": dy}, **options)
    from_above = {"dy": by_head(dy), "dfinal_state": weights["dfinal_state"]}
    scan = part(ssd_backward, backend, of_scan, from_above, dt_softplus=True)
    from_above = {"dy": np.concatenate([*map(flat, (scan.x, scan.B, scan.C))], 2)}
    from_above["dfinal_state"] = weights["dfinal_conv_state"]
    conv = part(conv1d_backward, backend, of_conv, from_above, activation=activation)
    row = np.concatenate([dz if has_norm else flat(scan.z), conv.x, scan.dt], 2)
    return (
        y, conv_state, state, row, conv.weight, conv.bias, scan.A, scan.D, scan.dt_bias, dnorm_weight,
        conv.initial_state, scan.initial_state,
    )  # fmt: skip


def check(backend, inputs, styles, options):
    results = run(mixer, backend, inputs, styles, **options)
    weights = cotangents(results, [result.dtype for result in results])
    found = *results, *run(mixer_backward, backend, inputs | weights, styles, **options)
    for got, want in zip(found, by_parts(backend, inputs, weights, **options), strict=True):
        assert (got is None) == (want is None)
        assert (
            got is None
            or worst_error(got, want.astype(np.float64), None) <= MIXER_BOUNDS[inputs["zxbcdt"].dtype].outputs
        )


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
def test_inputs_that_miss_the_bounds_against_float64(backend, sizes, seed, group_size, activation):
    options = {"headdim": sizes[3], "ngroups": 1, "group_size": group_size, "activation": activation}
    check(backend, sample(*sizes, width=2, seed=seed), {}, options | {"norm_before_gate": False})
