"""Seeded inputs, for the command line and the tests."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssdnumba.dtypes import FLOAT32, DType

Sample = dict[str, NDArray[Any]]


def mamba_inputs(
    batch: int, seqlen: int, nheads: int, headdim: int, ngroups: int, dstate: int, dtype: DType, seed: int = 0
) -> Sample:
    """As Mamba-2 starts out, for `dt_softplus=True`: A in [-16, -1] and step sizes around [0.001, 0.1]."""
    random = np.random.default_rng(seed)

    def normal(*shape: int) -> NDArray[Any]:
        return random.standard_normal((batch, seqlen, *shape), np.float32).astype(dtype)

    typical_step = np.exp(random.uniform(np.log(0.001), np.log(0.1), nheads))
    return {
        "x": normal(nheads, headdim),
        "dt": normal(nheads),
        "A": -random.uniform(1, 16, nheads).astype(FLOAT32),
        "B": normal(ngroups, dstate),
        "C": normal(ngroups, dstate),
        "D": random.standard_normal(nheads, np.float32),
        "dt_bias": np.log(np.expm1(typical_step)).astype(FLOAT32),
        "z": normal(nheads, headdim),
    }


def mixer_inputs(
    batch: int,
    seqlen: int,
    nheads: int,
    headdim: int,
    ngroups: int,
    dstate: int,
    dtype: DType,
    width: int = 4,
    seed: int = 0,
) -> Sample:
    """For `mixer`, with the scan's parameters as in `mamba_inputs`."""
    random, scan = np.random.default_rng(seed), mamba_inputs(0, 0, nheads, headdim, ngroups, dstate, dtype, seed)
    inner, channels = nheads * headdim, nheads * headdim + 2 * ngroups * dstate
    return {name: scan[name] for name in ("A", "D", "dt_bias")} | {
        "zxbcdt": random.standard_normal((batch, seqlen, inner + channels + nheads), np.float32).astype(dtype),
        "conv_weight": random.normal(0, 0.5, (channels, width)).astype(dtype),
        "conv_bias": random.normal(0, 0.5, channels).astype(dtype),
        "norm_weight": random.normal(1, 0.3, inner).astype(dtype),
    }


def mamba3_inputs(
    batch: int,
    seqlen: int,
    nheads: int,
    headdim: int,
    ngroups: int,
    dstate: int,
    nangles: int,
    dtype: DType,
    seed: int = 0,
) -> Sample:
    """For `mamba3`, with step sizes as in `mamba_inputs` and a rate of decay for each token."""
    random, scan = (
        np.random.default_rng([seed, 3]),
        mamba_inputs(batch, seqlen, nheads, headdim, ngroups, dstate, dtype, seed),
    )
    dt = np.logaddexp(0, scan["dt"].astype(FLOAT32) + scan["dt_bias"])
    return {name: scan[name] for name in ("x", "B", "C", "D", "z")} | {
        "dt": dt,
        "log_decay": -dt * np.logaddexp(0, random.standard_normal(dt.shape, np.float32)),
        "trap": random.standard_normal(dt.shape, np.float32).astype(dtype),
        "angles": random.standard_normal((*dt.shape, nangles), np.float32).astype(dtype),
        "B_bias": random.normal(1, 0.3, (nheads, dstate)).astype(FLOAT32),
        "C_bias": random.normal(1, 0.3, (nheads, dstate)).astype(FLOAT32),
    }


def cutlass_inputs(
    batch: int,
    nchunks: int,
    chunk: int,
    nheads: int,
    headdim: int,
    ngroups: int,
    dstate: int,
    dtype: DType,
    seed: int = 0,
) -> Sample:
    """For `ssd_chunked`, distributed as in CUTLASS's example 111."""
    random = np.random.default_rng(seed)
    wide, shared = (batch, nheads, headdim, nchunks, chunk), (batch, ngroups, dstate, nchunks, chunk)
    shapes = {"x": wide, "B": shared, "C": shared, "D": (nheads, headdim), "z": wide}
    integers = {name: random.integers(-2, 3, shape, np.int8).astype(dtype) for name, shape in shapes.items()}
    return integers | {
        name: random.normal(0, 0.05, (batch, nheads, nchunks, chunk)).astype(dtype) for name in ("delta", "delta_a")
    }
