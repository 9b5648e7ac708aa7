"""Tensors that are neither NumPy's, torch's nor JAX's."""

import numpy as np
import pytest
import torch

from ssdnumba import ArgumentError, cumsum, ssd, ssd_backward, ssd_step
from ssdnumba.cli.devices import to_gpu, to_numpy
from ssdnumba.dtypes import FLOAT32
from ssdnumba.layout import dense_strides
from ssdnumba.runtime.device_array import relabel_as_bfloat16
from tests.harness import assert_same_bits, both_devices, run
from tests.ops.scan.hard_inputs import sample
from tests.producer import CPU, CUDA, LegacyProducer, Producer
from tests.torch_inputs import assert_equal, torch_inputs

pytestmark = pytest.mark.compiler  # cuda-core comes with it, and reads what NumPy cannot


def produce(array, backend, kind=Producer, **options):
    """64 bytes into its buffer."""
    memory = np.concatenate([np.zeros(64, np.uint8), array.reshape(-1).view(np.uint8)])
    owner, device = (memory, CPU) if backend == "cpu" else (to_gpu(memory), CUDA)
    address = memory.ctypes.data if backend == "cpu" else owner.address
    return kind(address, 64, array.shape, dense_strides(array.shape), array.dtype, (device, 0), owner, **options)


@both_devices
@pytest.mark.parametrize(("kind", "readonly"), [(Producer, False), (Producer, True), (LegacyProducer, False)])
def test_both_capsules_with_an_offset_and_read_only_inputs(backend, kind, readonly):
    inputs = sample(70)
    results = ssd(
        **{name: produce(array, backend, kind, readonly=readonly) for name, array in inputs.items()}, backend=backend
    )
    for got, want in zip(results, run(ssd, backend, inputs), strict=True):
        assert_same_bits(to_numpy(got), want)


@both_devices
@pytest.mark.parametrize("kind", [Producer, LegacyProducer])
def test_out_is_written_in_place(backend, kind):
    out = produce(np.zeros(5, np.float32), backend, kind)
    assert cumsum(produce(np.ones(5, np.float32), backend), out=out) is out
    np.testing.assert_array_equal(to_numpy(out), [1, 2, 3, 4, 5])


@both_devices
def test_read_only_results_are_refused(backend):
    inputs = sample(1)
    tensors = {name: produce(array, backend, readonly=True) for name, array in inputs.items()}
    for name, like in (("out", "x"), ("final_state", "initial_state")):
        with pytest.raises(ArgumentError, match=f"{name} is read-only"):
            ssd(**tensors, **{name: tensors[like]})
    token = {name: produce(inputs[name][:, 0], backend) for name in ("x", "dt", "B", "C")}
    with pytest.raises(ArgumentError, match="state is read-only"):
        ssd_step(tensors["initial_state"], **token, A=tensors["A"])


@pytest.mark.gpu
def test_the_producer_is_told_the_stream_and_a_consumer_waits_for_it():
    side, a = torch.cuda.Stream(), produce(np.ones(1000, np.float32), "portable")
    cumsum(a)
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)
    sums = torch.from_dlpack(cumsum(a, stream=side))
    assert a.streams == [1, side.cuda_stream]
    assert sums.tolist() == list(range(1, 1001))


@pytest.mark.gpu
@pytest.mark.parametrize("named", [False, True])
def test_cupy_on_its_stream_has_the_bits_of_torch(named):
    cupy = pytest.importorskip("cupy")
    tensors = torch_inputs("hopper", 1, 8192, 6)
    expected = ssd(**tensors, dt_softplus=True)
    expected += ssd_backward(expected[0], **tensors, dt_softplus=True)[:-1]
    arrays, side = (
        {name: cupy.from_dlpack(tensor) for name, tensor in tensors.items()},
        cupy.cuda.Stream(non_blocking=True),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
        torch.cuda._sleep(100_000_000)
    with cupy.cuda.Stream.null if named else side:
        results = ssd(**arrays, dt_softplus=True, stream=side if named else None)
        results += ssd_backward(results[0], **arrays, dt_softplus=True, stream=side if named else None)[:-1]
    assert all(isinstance(result, cupy.ndarray) for result in results)
    side.synchronize()
    assert_equal(map(torch.from_dlpack, results), expected)


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_our_bfloat16_capsules_of_both_versions(max_version):
    values = torch.randn(3, 5).bfloat16()
    capsule = values.view(torch.uint16).numpy().__dlpack__(max_version=max_version)
    relabel_as_bfloat16(capsule)
    assert torch.equal(torch.from_dlpack(capsule), values)


@pytest.mark.gpu
@pytest.mark.parametrize("producer", ["reversed cupy", "numba"])
def test_the_cuda_array_interface(producer):
    cupy, inputs = pytest.importorskip("cupy"), sample(70, FLOAT32)
    vars(np).setdefault("row_stack", np.vstack)  # numba-cuda names it on import
    cuda = pytest.importorskip("numba.cuda")
    place = cuda.to_device if producer == "numba" else lambda array: cupy.flip(cupy.asarray(np.flip(array).copy()))
    results = ssd(**{name: place(array) for name, array in inputs.items()}, cu_seqlens=place(np.array([0, 70])))
    for got, want in zip(results, run(ssd, "portable", inputs), strict=True):
        assert_same_bits(cuda.as_cuda_array(got).copy_to_host(), want)


def test_pinned_memory_is_on_the_host():
    class Pinned:
        __dlpack__ = np.ones(3, np.float32).__dlpack__  # which refuses any stream

        def __dlpack_device__(self):
            return 3, 0

    np.testing.assert_array_equal(cumsum(Pinned()), [1, 2, 3])


def test_a_null_address_is_refused():
    with pytest.raises(ArgumentError, match="a has elements, but its address is null"):
        cumsum(Producer(0, 0, (3,), (1,), FLOAT32, (CPU, 0), None))
