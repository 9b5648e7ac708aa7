"""One token."""

import numpy as np

from ssdnumba.dtypes import accumulation_dtype
from ssdnumba.numerics import Array, Arrays, activate_dt, sigmoid
from ssdnumba.ops.decode.spec import StepOptions


def _with_rank(array: Array, rank: int) -> Array:
    return array.reshape(array.shape + (1,) * (rank - array.ndim))


def step(options: StepOptions, arrays: Arrays) -> None:
    dtype, out, (batch, nheads, _) = accumulation_dtype(arrays["x"].dtype), arrays["out"], arrays["x"].shape
    bias = _with_rank(arrays["dt_bias"], 2) if "dt_bias" in arrays else None
    dt = activate_dt(_with_rank(arrays["dt"], 3), bias, options.dt_softplus, options.dt_limit)[1].astype(dtype)[
        ..., None
    ]
    A, group = _with_rank(arrays["A"], 3).astype(dtype), np.arange(nheads) // (nheads // arrays["B"].shape[1])
    for index, row in enumerate(arrays.get("state_indices", range(batch))):
        if row < 0:
            out[index] = 0
            continue
        x, B, C = (arrays[name][index].astype(dtype) for name in ("x", "B", "C"))
        state = arrays["state"][row].astype(dtype) * np.exp(dt[index] * A) + dt[index] * x[..., None] * B[group, None]
        arrays["state"][row] = state
        y = (state @ C[group, :, None])[..., 0]
        if "D" in arrays:
            y += _with_rank(arrays["D"], 2).astype(dtype) * x
        if "z" in arrays:
            z = arrays["z"][index].astype(dtype)
            y *= z * sigmoid(z)
        out[index] = y
