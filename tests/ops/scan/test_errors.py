"""Bad input gets an error that names the cause. `run` checks that nothing was written by then."""

import numpy as np
import pytest

from ssdnumba import SSDError, cumsum, explain, ssd, ssd_chunked
from ssdnumba.dtypes import BFLOAT16, FLOAT32
from ssdnumba.samples import cutlass_inputs, mamba_inputs
from tests.harness import INDEX_TENSORS, every_backend, gpu_backends, run


def good():
    inputs = mamba_inputs(1, 20, 4, 8, 2, 16, BFLOAT16)
    return inputs | {"out": np.zeros_like(inputs["x"]), "final_state": np.zeros((1, 4, 8, 16), FLOAT32)}


def zeros(*shape, dtype=BFLOAT16):
    return np.zeros(shape, dtype)


POOL = zeros(3, 4, 8, 16, dtype=FLOAT32)
TWO = {"cu_seqlens": np.array([0, 5, 20]), "final_state": POOL}
BAD_SHAPES = [
    ({"x": zeros(20, 4, 8)}, ValueError, r"x has shape \(20, 4, 8\); \(batch, seqlen, nheads, headdim\)"),
    ({"dt": zeros(1, 19, 4)}, ValueError, r"dt has shape \(1, 19, 4\).*\(1, 20, 4\) is needed"),
    ({"A": zeros(4, 1)}, ValueError, "A has shape"),
    ({"C": zeros(1, 20, 2, 8)}, ValueError, "C has shape"),
    ({"B": zeros(1, 20, 3, 16), "C": zeros(1, 20, 3, 16)}, ValueError, "4 heads, which the 3 groups"),
    ({"B": zeros(1, 20, 2, 0), "C": zeros(1, 20, 2, 0)}, ValueError, "dstate is 0"),
    ({"D": zeros(4, 7)}, ValueError, r"D has shape \(4, 7\).*\(4,\) or \(4, 8\) or \(4, 1\)"),
    ({"z": zeros(1, 20, 4, 16)}, ValueError, "z has shape"),
    ({"dt_bias": zeros(2)}, ValueError, "dt_bias has shape"),
    ({"initial_state": zeros(1, 4, 16, 8)}, ValueError, "initial_state has shape"),
    ({"final_state": POOL}, ValueError, "final_state has shape"),
    ({"out": zeros(1, 20, 4, 8, dtype=FLOAT32)}, TypeError, "out has dtype float32; x's dtype, bfloat16"),
    ({"out": np.broadcast_to(zeros(1, 1, 4, 8), (1, 20, 4, 8))}, ValueError, "out has strides.*overlap"),
    ({"dt": zeros(1, 20, 4, dtype=np.int32)}, TypeError, "dt has dtype int32"),
    ({"cu_seqlens": np.array([0.0, 20.0])}, TypeError, "cu_seqlens has dtype float64.*int32, int64"),
    ({"cu_seqlens": zeros(0, dtype=np.int32)}, ValueError, "cu_seqlens is empty"),
    ({"initial_state_indices": np.array([0])}, ValueError, "initial_state is needed"),
    (TWO | {"state_indices": np.array([0])}, ValueError, "state_indices has shape"),
]
BAD_VALUES = [
    ({"cu_seqlens": np.array([1, 20])}, "cu_seqlens starts at 1"),
    ({"cu_seqlens": np.array([0, 21])}, "ends at 21, but x has only 20"),
    (TWO | {"cu_seqlens": np.array([0, 9, 4]), "state_indices": np.array([0, 1])}, "falls from 9 to 4"),
    (TWO | {"state_indices": np.array([0, 3])}, "holds 3, but final_state has only 3 rows"),
    (TWO | {"state_indices": np.array([2, 2])}, "holds 2 more than once"),
    (TWO | {"state_indices": np.array([0, 2]), "initial_state": POOL[:2].copy()}, "initial_state has only 2 rows"),
    (
        TWO | {"state_indices": np.array([0, 1]), "initial_state": POOL, "initial_state_indices": np.array([1, -1])},
        "reads row 1, which another sequence writes",
    ),
]


@every_backend
@pytest.mark.parametrize(("changes", "kind", "message"), BAD_SHAPES)
def test_bad_shapes_and_dtypes(backend, changes, kind, message):
    with pytest.raises(kind, match=message) as caught:
        run(ssd, backend, good() | changes)
    assert isinstance(caught.value, SSDError)


@every_backend
@pytest.mark.parametrize(("changes", "message"), BAD_VALUES)
def test_bad_values_on_the_host(backend, changes, message):
    with pytest.raises(ValueError, match=message):
        run(ssd, backend, good() | changes, dict.fromkeys(INDEX_TENSORS, "host"))


@gpu_backends
@pytest.mark.parametrize(("changes", "message"), BAD_VALUES)
def test_bad_values_on_the_gpu_are_found_on_request(backend, changes, message, monkeypatch):
    monkeypatch.setenv("SSDNUMBA_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        run(ssd, backend, good() | changes)


@gpu_backends
def test_tensors_on_different_devices(backend):
    with pytest.raises(ValueError, match="A is on the CPU, but x is on cuda:0"):
        run(ssd, backend, good(), {"A": "host"})


@gpu_backends
def test_float64_is_for_the_cpu(backend):
    with pytest.raises(TypeError, match="A has dtype float64; on cuda:0"):
        run(ssd, backend, good() | {"A": np.zeros(4)})


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"x": None}, TypeError, "x is None"),
        ({"B": None}, TypeError, "B is None"),
        ({"A": [1.0] * 4}, TypeError, "A is a list"),
        ({"backend": "triton"}, ValueError, "backend is 'triton'"),
        ({"backend": "hopper"}, ValueError, "x is on the CPU"),
        ({"dt_limit": (1, 0)}, ValueError, "dt_limit is"),
        ({"dt_limit": (0, np.nan)}, ValueError, "dt_limit is"),
        ({"dt_limit": 3}, TypeError, "a pair of numbers"),
        ({"stream": "default"}, TypeError, "stream is a str"),
        ({"out": np.broadcast_to(zeros(1, 20, 4, 8), (1, 20, 4, 8))}, ValueError, "out is read-only"),
        ({"state_indices": [0], "final_state": None}, ValueError, "final_state is needed"),
        ({"cu_seqlens": [0, 20], "x": zeros(2, 20, 4, 8)}, ValueError, "a batch of 1"),
    ],
)
@pytest.mark.parametrize("function", [ssd, explain])
def test_bad_arguments(function, changes, kind, message):
    with pytest.raises(kind, match=message) as caught:
        function(**good() | changes)
    assert isinstance(caught.value, SSDError)


def test_the_other_operations_check_too():
    with pytest.raises(ValueError, match="delta_a has shape"):
        ssd_chunked(**cutlass_inputs(1, 2, 8, 2, 8, 1, 8, BFLOAT16) | {"delta_a": zeros(1, 2, 16)})
    with pytest.raises(ValueError, match=r"a has shape \(\); \(\.\.\., length\)"):
        cumsum(zeros())
    with pytest.raises(TypeError, match="float32 is needed"):
        cumsum(zeros(3), out=zeros(3))
