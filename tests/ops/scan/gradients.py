"""The contract's bounds on the scan's gradients."""

import math

import numpy as np

from ssdnumba import reference
from ssdnumba.accuracy import BOUNDS, GRADIENT_ROUNDINGS, element_bounds, summing_error, worst_share
from ssdnumba.dtypes import FLOAT16
from ssdnumba.ops.scan.spec import GradientsWithDecay
from tests.criterion import assert_meets_criterion
from tests.ops.scan.recurrence import expected_gradients, noisy_scans

SAVE_INTERVAL = 128  # tokens over which the gradient of a decay is a difference of sums
HEAD_AXES = {"x": 2, "dt": 2, "B": 2, "C": 2, "z": 2, "log_decay": 2, "initial_state": 1}


def _magnitudes(inputs, at_least, options):
    """The gradients over absolute values. Also those that dt, A and dt_bias get through the decays nearby."""
    given = {name: array for name, array in inputs.items() if name not in ("dy", "dfinal_state")}
    true, limits = reference.Scan.of(**given, **options), options.get("dt_limit", (0.0, math.inf))
    scan = true.absolute(at_least)

    def size(name):
        return np.maximum(abs(inputs.get(name, np.zeros(())).astype(float)), at_least)

    terms = {name: getattr(scan, name) for name in ("x", "dt", "B", "C", "D", "initial_state", "log_decay")}
    terms |= {"A": np.zeros(()), "dy": size("dy") * scan.gate, "dfinal_state": size("dfinal_state")}
    M = expected_gradients(terms | {name: inputs[name] for name in inputs.keys() & {"cu_seqlens", "seq_idx"}})
    unclipped = reference.Scan.of(**given, **options | {"dt_limit": (-math.inf, math.inf)}).dt
    slope = np.maximum(
        (unclipped == np.clip(unclipped, *limits)) * (-np.expm1(-unclipped) if options.get("dt_softplus") else 1),
        at_least,
    )

    def through_decay(da, direct):
        dt = (direct + size("A") * da) * slope
        return {"dt": dt, "A": (scan.dt * da).sum((0, 1)), "dt_bias": dt.sum((0, 1)), "log_decay": da}

    if "z" in inputs:
        opening = np.exp(-np.logaddexp(0, -inputs["z"].astype(float)))
        gate_slope = np.maximum(opening * (1 + size("z") * (1 - opening)), at_least)
        M["z"] = size("dy") * scan._replace(gate=gate_slope).run()[0]
    if "D" in inputs:
        M["D"] = M["D"].reshape(inputs["D"].shape)
    sums = np.pad(M["log_decay"], ((0, 0), (SAVE_INTERVAL + 1, SAVE_INTERVAL), (0, 0))).cumsum(1)
    return M | through_decay(M["log_decay"], M["dt"]), through_decay(
        sums[:, 2 * SAVE_INTERVAL + 1 :] - sums[:, : -2 * SAVE_INTERVAL - 1], 0
    )


def gradient_bounds(inputs, **options):
    """For every element, on any input."""
    (M, nearby), (U, _), x = _magnitudes(inputs, 0, options), _magnitudes(inputs, 1, options), inputs["x"]
    terms = x.shape[0] * x.shape[1] + x.shape[2] * x.shape[3] + inputs["B"].shape[3]
    return {
        name: element_bounds(x.dtype, inputs[name].dtype, GRADIENT_ROUNDINGS, terms, M[name], U[name])
        + summing_error(x.dtype, terms) * nearby.get(name, 0)
        for name in GradientsWithDecay._fields
        if name in inputs
    }


def with_output_gradients(inputs, seed=5, on_state=True):
    random, x = np.random.default_rng(seed), inputs["x"]
    nseqs = len(inputs["cu_seqlens"]) - 1 if "cu_seqlens" in inputs else len(x)
    state = {"dfinal_state": random.standard_normal((nseqs, *x.shape[2:], inputs["B"].shape[3]), np.float32)}
    return inputs | {"dy": random.standard_normal(x.shape).astype(x.dtype)} | (state if on_state else {})


def assert_gradients_match(gradients, inputs, is_ordinary=True, **options):
    """Every element is within its bound, and on independent values each head's L2 error meets the criterion.

    A gradient is held to the L2 bound of x's dtype, or of its own if that is coarser.
    """
    expected, x, for_elements = expected_gradients(inputs, **options), inputs["x"], gradient_bounds(inputs, **options)
    runs = noisy_scans(expected_gradients, inputs, options)
    assert len(gradients) == 9 + ("log_decay" in inputs)
    for name in GradientsWithDecay._fields:
        got = getattr(gradients, name)
        if name not in inputs:
            assert got is None
            continue
        want, axis, bounds = expected[name], HEAD_AXES.get(name), max(BOUNDS[x.dtype], BOUNDS[got.dtype])
        assert (got.shape, got.dtype) == (inputs[name].shape, inputs[name].dtype)
        assert (share := worst_share(got, want, for_elements[name])) <= 1, (
            f"d{name}: {share:.2f} times an element's bound"
        )
        if not is_ordinary:
            continue
        # Below its smallest normal number, float16 cannot hold even the exact answer to the bound.
        size = np.maximum(abs(want), np.finfo(FLOAT16).tiny * (got.dtype == FLOAT16) * (want != 0))
        bound = bounds.parameter_gradients if axis is None else bounds.gradients
        assert_meets_criterion(got, want, bound, runs, name, axis, size)
