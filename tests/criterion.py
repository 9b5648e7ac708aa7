"""The criterion for a relative L2 error, which also holds where a sum cancels. docs/accuracy.md gives its reasons."""

import functools

import numpy as np

from ssdnumba.accuracy import SMALLEST_NORM

NOISY_RUNS, DEVIATIONS = 16, 4


def noisy_runs(compute, u):
    """Made when they are first asked for. `compute(noise)` multiplies what the call rounds by `noise(its shape)`."""
    random = np.random.default_rng(0)
    return functools.cache(lambda: [compute(lambda shape: 1 + random.uniform(-u, u, shape)) for _ in range(NOISY_RUNS)])


def assert_meets_criterion(got, want, bound, runs, key, head_axis=None, scale=None):
    """For each head, ‖got - want‖ <= max(bound ‖want‖, 4 s). `key` picks this result from one of the noisy `runs`."""
    assert got.shape == want.shape

    def norms(values):
        return np.sqrt(np.square(values).sum(tuple(axis for axis in range(want.ndim) if axis != head_axis)))

    error, size = norms(got.astype(float) - want), np.maximum(norms(want if scale is None else scale), SMALLEST_NORM)
    if (error <= bound * size).all():
        return
    s = np.sqrt(np.mean([np.square(norms(run[key] - want)) for run in runs()], 0))
    share = np.max(error / np.maximum(bound * size, DEVIATIONS * s))
    assert share <= 1, f"{key}: an L2 error of up to {np.max(error / size):.2e}, {share:.2f} times what is allowed"
