"""What the tests of hard cases share."""

import numpy as np
import pytest

from ssdnumba.dtypes import BFLOAT16
from ssdnumba.samples import mamba_inputs
from tests.harness import HOPPER, PORTABLE
from tests.ops.scan.strategies import float_types

every_backend_and_dtype = pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        pytest.param(param.values[0], dtype, marks=param.marks, id=f"{param.values[0]}-{dtype}")
        for param in (pytest.param("cpu"), PORTABLE, HOPPER)
        for dtype in float_types(param.values[0])[:3]
    ],
)
OFFSETS = np.array([0, 5, 70, 71, 71, 200], np.int32)


def sample(seqlen, dtype=BFLOAT16, batch=1, nheads=2, headdim=64, ngroups=1, dstate=128, nseqs=None):
    """With every optional input but z."""
    inputs = mamba_inputs(batch, seqlen, nheads, headdim, ngroups, dstate, dtype)
    del inputs["z"]
    shape = batch if nseqs is None else nseqs, nheads, headdim, dstate
    return inputs | {"initial_state": np.random.default_rng(1).standard_normal(shape, np.float32)}


def with_strong_decay(inputs, ordinary_share):
    """dt A is near -400, for calls without softplus."""
    random, shape = np.random.default_rng(2), inputs["dt"].shape
    dt = np.where(random.random(shape) < ordinary_share, 0.01, random.uniform(24, 26, shape))
    inputs["A"][:], inputs["dt_bias"][:] = -16, 0
    return inputs | {"dt": dt.astype(inputs["x"].dtype)}
