"""`ssd_chunked`, on the data of CUTLASS's example 111."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssdnumba import reference, ssd_chunked
from ssdnumba.accuracy import BOUNDS, worst_error
from ssdnumba.dtypes import BFLOAT16
from ssdnumba.samples import cutlass_inputs
from tests.harness import STYLES, every_backend, run
from tests.ops.scan.strategies import float_types


def check(backend, inputs, styles=None, **buffers):
    results = run(ssd_chunked, backend, inputs | buffers, styles)
    for got, want in zip(results, reference.ssd_chunked(**inputs), strict=True):
        assert got.shape == want.shape
        assert worst_error(got, want, 1) <= BOUNDS[inputs["x"].dtype].outputs


@every_backend
@pytest.mark.parametrize("skip", ["none", "per head", "per channel"])
@pytest.mark.parametrize("gated", [False, True])
def test_the_example_problem(backend, skip, gated):
    inputs = cutlass_inputs(3, 8, 128, 4, 64, 2, 128, BFLOAT16)
    D, z = inputs.pop("D"), inputs.pop("z")
    inputs |= {"none": {}, "per head": {"D": D[:, 0]}, "per channel": {"D": D}}[skip]
    check(backend, inputs | {"z": z} if gated else inputs)


@every_backend
@given(data=st.data())
def test_any_chunks_and_strides(backend, data):
    nchunks, chunk = data.draw(st.integers(1, 4)), data.draw(st.sampled_from([7, 8, 40, 64, 100]))
    headdim, dtype = data.draw(st.sampled_from([16, 64, 72])), data.draw(st.sampled_from(float_types(backend)))
    inputs = cutlass_inputs(2, nchunks, chunk, data.draw(st.sampled_from([2, 4])), headdim, 2, 128, dtype)
    inputs["initial_state"] = np.random.default_rng(0).standard_normal((*inputs["x"].shape[:3], 128), np.float32)
    styles = data.draw(st.dictionaries(st.sampled_from([*inputs, "out"]), st.sampled_from(STYLES), max_size=3))
    check(backend, inputs, styles, out=np.full_like(inputs["x"], np.nan))
