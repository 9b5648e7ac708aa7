"""Tensors with unmapped memory beside them, where even a read that is thrown away faults."""

import contextlib
from unittest import mock

import numpy as np
import pytest

from ssdnumba import ssd, ssd_backward
from ssdnumba.dsl.tiles.sizes import round_up
from ssdnumba.runtime.driver import api, checked, on_device
from tests import harness
from tests.harness import assert_matches_reference, gpu_backends, run
from tests.ops.scan.gradients import assert_gradients_match, with_output_gradients
from tests.ops.scan.hard_inputs import OFFSETS, sample
from tests.producer import CUDA, Producer

PAGE = 2 << 20


def between_holes(size, cleanup):
    """The address of `size` mapped bytes, with an unmapped page before and after them."""
    cuda = api()
    kind, access = cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
    kind.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    kind.location.type = access.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    reserved = int(checked(cuda.cuMemAddressReserve(size + 2 * PAGE, 0, 0, 0)))
    cleanup.callback(cuda.cuMemAddressFree, reserved, size + 2 * PAGE)
    memory = checked(cuda.cuMemCreate(size, kind, 0))
    cleanup.callback(cuda.cuMemRelease, memory)
    checked(cuda.cuMemMap(reserved + PAGE, size, 0, memory, 0))
    cleanup.callback(cuda.cuMemUnmap, reserved + PAGE, size)
    checked(cuda.cuMemSetAccess(reserved + PAGE, size, [access], 1))
    return reserved + PAGE


@pytest.fixture(params=["before", "after"])
def holes(request):
    """The harness puts every input, result and workspace right beside a hole."""

    def to_gpu(array):
        size = round_up(array.nbytes, PAGE)
        address = between_holes(size, cleanup) + (size - round_up(array.nbytes, 16)) * (request.param == "after")
        checked(api().cuMemcpyHtoD(address, array.ctypes.data, array.nbytes))
        memory = Producer(address, 0, array.shape, (1,), np.dtype(np.uint8), (CUDA, 0), None)
        memory.address = address
        return memory

    with on_device(0), contextlib.ExitStack() as cleanup, mock.patch.multiple(harness, to_gpu=to_gpu, GUARD_BYTES=0):
        yield


@gpu_backends
@pytest.mark.parametrize("packed", [False, True])
def test_a_ragged_scan_touches_only_its_tensors(backend, packed, holes):
    inputs = sample(200, headdim=80, nseqs=5) | {"cu_seqlens": OFFSETS} if packed else sample(150, batch=2, headdim=80)
    assert_matches_reference(run(ssd, backend, inputs, dt_softplus=True), inputs, dt_softplus=True)
    del inputs["initial_state"]  # the backward then reads a state of zeros, from out of bounds
    inputs = with_output_gradients(inputs, on_state=False)
    assert_gradients_match(run(ssd_backward, backend, inputs, dt_softplus=True), inputs, dt_softplus=True)
