"""One token."""

import numpy as np

from ssdnumba.cpu.chunk import sigmoid, step_sizes
from ssdnumba.cpu.sequences import Array, Arrays
from ssdnumba.problem import Problem


def _with_rank(array: Array, rank: int) -> Array:
    return array.reshape(array.shape + (1,) * (rank - array.ndim))


def step(problem: Problem, arrays: Arrays) -> None:
    dtype, out = problem.state_dtype, arrays["out"]
    bias = _with_rank(arrays["dt_bias"], 2) if "dt_bias" in arrays else None
    steps = step_sizes(problem, _with_rank(arrays["dt"], 3), bias)[1].astype(dtype)[..., None]
    A, group = (
        _with_rank(arrays["A"], 3).astype(dtype),
        np.arange(problem.nheads) // (problem.nheads // problem.ngroups),
    )
    for index, row in enumerate(arrays.get("state_indices", range(problem.batch))):
        if row < 0:
            out[index] = 0
            continue
        x, B, C = (arrays[name][index].astype(dtype) for name in ("x", "B", "C"))
        state = (
            arrays["state"][row].astype(dtype) * np.exp(steps[index] * A) + steps[index] * x[..., None] * B[group, None]
        )
        arrays["state"][row] = state
        y = (state @ C[group, :, None])[..., 0]
        if "D" in arrays:
            y += _with_rank(arrays["D"], 2).astype(dtype) * x
        if "z" in arrays:
            z = arrays["z"][index].astype(dtype)
            y *= z * sigmoid(z)
        out[index] = y
