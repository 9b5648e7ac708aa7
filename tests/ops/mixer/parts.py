"""The mixer as its three parts, called one by one, and the criterion that follows from rounding between them."""

from functools import partial

import numpy as np

from ssdnumba import (
    MixerGradients,
    conv1d,
    conv1d_backward,
    mixer_backward,
    reference,
    rmsnorm,
    rmsnorm_backward,
    ssd,
    ssd_backward,
)
from ssdnumba.accuracy import MIXER_BOUNDS, unit_roundoff
from tests.criterion import assert_meets_criterion, noisy_runs
from tests.harness import in_float64, run

RESULTS = "y", "final_conv_state", "final_state"


def by_parts(
    backend, inputs, headdim, ngroups=1, group_size=None, norm_before_gate=False, activation="silu", noise=None
):
    """The three results, and with `dy` among the inputs the gradients too. `noise` goes between the parts."""

    def part(function, tensors, more=None, **options):
        given = {name: each for name, each in (tensors | (more or {})).items() if each is not None}
        return run(function, backend, given, **options)

    def rounded(values):
        return values if noise is None else values * noise(values.shape)

    get, nheads, (batch, seqlen, _) = inputs.get, len(inputs["A"]), inputs["zxbcdt"].shape
    inner, has_norm = nheads * headdim, "norm_weight" in inputs
    z, xBC, dt = np.split(inputs["zxbcdt"], [inner, -nheads], 2)
    flat, by_head = (partial(np.reshape, shape=(batch, seqlen, *axes)) for axes in ([-1], [nheads, headdim]))
    packing = {name: get(name) for name in ("cu_seqlens", "seq_idx")}

    of_conv = packing | {"x": xBC, "weight": get("conv_weight"), "bias": get("conv_bias"), "mask": get("mask")}
    of_conv["initial_state"] = get("initial_conv_state")
    convolved, conv_state = part(conv1d, of_conv, activation=activation)
    x, BC = np.split(rounded(convolved), [inner], 2)
    B, C = np.moveaxis(BC.reshape(batch, seqlen, 2, ngroups, -1), 2, 0)
    of_scan = packing | {name: get(name) for name in ("A", "D", "dt_bias", "initial_state")}
    of_scan |= {"x": by_head(x), "dt": dt, "B": B, "C": C, "z": None if has_norm else by_head(z)}
    y, state = part(ssd, of_scan, dt_softplus=True)
    y = rounded(flat(y))
    if has_norm:
        of_norm = {"x": y, "z": z, "weight": get("norm_weight")}
        options = {"group_size": group_size or inner // ngroups, "norm_before_gate": norm_before_gate}
        y = part(rmsnorm, of_norm, **options)
    found = dict(zip(RESULTS, (y, conv_state, state), strict=True))
    if "dy" not in inputs:
        return found

    dy, dnorm_weight = inputs["dy"], None
    if has_norm:
        dy, dnorm_weight, _, dz = part(rmsnorm_backward, of_norm, {"dy": dy}, **options)
    scan = part(
        ssd_backward, of_scan, {"dy": by_head(rounded(dy)), "dfinal_state": get("dfinal_state")}, dt_softplus=True
    )
    from_above = {"dy": rounded(np.concatenate([*map(flat, (scan.x, scan.B, scan.C))], 2))}
    conv = part(
        conv1d_backward, of_conv, from_above | {"dfinal_state": get("dfinal_conv_state")}, activation=activation
    )
    row = np.concatenate([dz if has_norm else flat(scan.z), conv.x, scan.dt], 2)
    gradients = MixerGradients(
        row, conv.weight, conv.bias, scan.A, scan.D, scan.dt_bias, dnorm_weight, conv.initial_state, scan.initial_state
    )
    return found | gradients._asdict()


def noisy_mixers(inputs, options):
    return noisy_runs(
        lambda noise: by_parts("cpu", in_float64(inputs), **options, noise=noise), unit_roundoff(inputs["zxbcdt"].dtype)
    )


def assert_results_match(results, inputs, **options):
    bound, runs = MIXER_BOUNDS[inputs["zxbcdt"].dtype].outputs, noisy_mixers(inputs, options)
    for name, got, want in zip(RESULTS, results, reference.mixer(**inputs, **options), strict=True):
        assert_meets_criterion(got, want, bound, runs, name)


def assert_gradients_match(gradients, inputs, **options):
    """Against the CPU's float64."""
    bound, runs = MIXER_BOUNDS[inputs["zxbcdt"].dtype].gradients, noisy_mixers(inputs, options)
    for name, got, want in zip(
        gradients._fields, gradients, mixer_backward(**in_float64(inputs), **options), strict=True
    ):
        assert (got is None) == (want is None)
        if got is not None:
            assert got.dtype == inputs[name].dtype
            assert_meets_criterion(got, want, bound, runs, name)
