import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ssdnumba import cumsum
from ssdnumba.dtypes import FLOAT32, GPU_FLOATS
from tests.harness import STYLES, cpu_and_default_gpu, run


def check(sums, a):
    assert sums.dtype == FLOAT32
    np.testing.assert_allclose(sums, a.astype(float).cumsum(-1), rtol=2e-7, atol=1e-9)


@cpu_and_default_gpu
@given(
    rows=st.lists(st.integers(0, 3), max_size=5),
    length=st.one_of(st.integers(0, 300), st.integers(2000, 9000)),
    dtype=st.sampled_from(GPU_FLOATS),
    styles=st.fixed_dictionaries({"a": st.sampled_from(STYLES), "out": st.sampled_from(STYLES)}),
    with_out=st.booleans(),
)
def test_agrees_with_numpy(backend, rows, length, dtype, styles, with_out):
    a = np.random.default_rng(length).standard_normal((*rows, length)).astype(dtype)
    check(run(cumsum, backend, {"a": a} | ({"out": np.full(a.shape, np.nan, FLOAT32)} if with_out else {}), styles), a)


@cpu_and_default_gpu
def test_one_long_row_in_place(backend):
    a = np.random.default_rng(0).random(3_000_001, np.float32)
    before = a.copy()
    check(run(cumsum, backend, {"a": a, "out": a}), before)


@cpu_and_default_gpu
def test_an_infinity_spoils_only_later_sums(backend):
    a = np.ones(5000, FLOAT32)
    a[2222] = np.inf
    check(run(cumsum, backend, {"a": a}), a)
