"""A call on a full GPU raises its framework's own error, writes nothing, and spoils no later call."""

import enum
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import ssdnumba
from ssdnumba.cli.devices import to_gpu, to_numpy
from ssdnumba.dtypes import FLOAT32
from ssdnumba.plan.catalogue import OPERATIONS
from ssdnumba.runtime.device_array import _allocate
from ssdnumba.runtime.driver import checked
from ssdnumba.runtime.frameworks import AnyProducer
from ssdnumba.runtime.torch_framework import Torch
from ssdnumba_adapters import torch as adapter
from tests.every_call import call_of, results_of
from tests.harness import both_devices
from tests.producer import CUDA, Producer
from tests.torch_inputs import assert_equal, device_of

Status = enum.IntEnum("Status", {"CUDA_ERROR_OUT_OF_MEMORY": 2})
TOO_LARGE = 2**19, 2**19  # a TiB of float32


def room_for(allocations):
    real, count = Torch.empty, itertools.count()

    def empty(*arguments):
        if next(count) == allocations:
            raise torch.OutOfMemoryError("no room")
        return real(*arguments)

    return mock.patch.object(Torch, "empty", empty)


@both_devices
@pytest.mark.parametrize("function", OPERATIONS, ids=lambda function: function.__name__)
def test_whichever_allocation_fails(backend, function):
    arguments, untouched = (call_of(function, device_of(backend)) for _ in range(2))
    for allocations in itertools.count():
        try:
            with room_for(allocations):
                found = results_of(function, arguments)
            break
        except torch.OutOfMemoryError:
            assert_equal(*(filter(torch.is_tensor, tree_leaves(each)) for each in (arguments, untouched)))
    assert allocations > 0 or function in (ssdnumba.ssd_flush, ssdnumba.mixer_flush)
    assert_equal(found, results_of(function, untouched))


@pytest.mark.parametrize(
    ("ones", "framework", "error", "message"),
    [
        (torch.ones, Torch, torch.OutOfMemoryError, r"^CUDA out of memory\."),
        (jnp.ones, AnyProducer, jax.errors.JaxRuntimeError, "^RESOURCE_EXHAUSTED"),
    ],
)
def test_the_drivers_error_becomes_the_frameworks(ones, framework, error, message):
    """The driver needs room of its own, to load a kernel."""
    full = mock.patch.object(framework, "empty", lambda *_: checked((Status.CUDA_ERROR_OUT_OF_MEMORY,)))
    with full, pytest.raises(error, match=message):
        ssdnumba.cumsum(ones(5))
    assert ssdnumba.cumsum(ones(5))[-1] == 5


@pytest.mark.parametrize(("status", "error"), [("OUT_OF_MEMORY", MemoryError), ("INVALID_VALUE", LookupError)])
def test_only_a_full_pool_is_a_memory_error(status, error):
    pool = mock.Mock(**{"allocate.side_effect": LookupError(f"CUDA_ERROR_{status}: The API call failed")})
    with pytest.raises(error):
        _allocate(pool, 1, None)


@pytest.mark.gpu
@pytest.mark.parametrize(("module", "needs_gradient"), [(ssdnumba, False), (adapter, False), (adapter, True)])
def test_torch_on_a_real_gpu(module, needs_gradient):
    weight = torch.ones(2**10, device="cuda", requires_grad=needs_gradient)
    want = module.rmsnorm(weight[None], weight)
    with pytest.raises(torch.OutOfMemoryError):
        module.rmsnorm(weight.expand(2**28, -1), weight)
    assert torch.equal(module.rmsnorm(weight[None], weight), want)


@pytest.mark.gpu
def test_cupy_on_a_real_gpu():
    cupy = pytest.importorskip("cupy")
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        ssdnumba.cumsum(cupy.broadcast_to(cupy.ones(1, "float32"), TOO_LARGE))
    assert ssdnumba.cumsum(cupy.ones(5, "float32"))[-1] == 5


@pytest.mark.gpu
def test_our_own_buffers_on_a_real_gpu():
    ones = to_gpu(np.ones(5, FLOAT32))
    with pytest.raises(MemoryError, match="no room for 1,099,511,627,776 bytes"):
        ssdnumba.cumsum(Producer(ones.address, 0, TOO_LARGE, (0, 0), FLOAT32, (CUDA, 0), ones))
    assert to_numpy(ssdnumba.cumsum(ones))[-1] == 5
