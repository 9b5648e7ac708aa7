"""Torch tensors whose values are not the memory at `data_ptr()`, through every entry point."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg  # registers a backend that opens no socket
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh

import ssdnumba
from ssdnumba import ArgumentError, SSDError
from ssdnumba.runtime import torch_framework
from ssdnumba_adapters import mamba_ssm
from ssdnumba_adapters import torch as adapter
from ssdnumba_adapters.torch import autograd, operators
from tests.harness import both_devices
from tests.torch_inputs import assert_equal, token_of, torch_inputs


def step_of(module):
    def step(inputs):
        state = torch.ones(1, 2, 64, 128, device=inputs["dt"].device)
        return module.ssd_step(state, **token_of(inputs)), state

    return step


ENTRY_POINTS = {
    "ssd": lambda inputs: ssdnumba.ssd(**inputs),
    "ssd_backward": lambda inputs: ssdnumba.ssd_backward(inputs["z"], **inputs),
    "ssd_step": step_of(ssdnumba),
    "torch.ssd": lambda inputs: adapter.ssd(**inputs),
    "torch.ssd with out": lambda inputs: adapter.ssd(**inputs, out=torch.empty_like(inputs["z"])),
    "torch.ssd_step": step_of(adapter),
    "mamba_ssm": lambda inputs: [mamba_ssm.mamba_chunk_scan_combined(**inputs, chunk_size=64)],
}
every_entry_point = pytest.mark.parametrize("function", ENTRY_POINTS.values(), ids=ENTRY_POINTS)


class Labelled(torch.Tensor):
    """Only its type differs, as with vLLM's parameters."""

    __torch_function__ = torch._C._disabled_torch_function_impl


def negated(tensor):
    view = torch.complex(tensor, -tensor).conj().imag
    assert view.is_neg()
    return view


def float32_inputs(backend):
    return torch_inputs(backend, 1, 70, 2, dtype=torch.float32)


@both_devices
@every_entry_point
@pytest.mark.parametrize("name", ["x", "D"])
@pytest.mark.parametrize("wrap", [AsyncCollectiveTensor, negated, lambda tensor: tensor.as_subclass(Labelled)])
def test_what_wraps_the_same_values_gives_the_same_result(backend, function, name, wrap):
    inputs = float32_inputs(backend)
    assert_equal(function(inputs | {name: wrap(inputs[name])}), function(inputs))


@both_devices
@every_entry_point
def test_a_zero_tensor_is_zeros(backend, function):
    inputs = float32_inputs(backend)
    zero = torch._efficientzerotensor(2, device=inputs["x"].device)
    assert_equal(function(inputs | {"A": zero}), function(inputs | {"A": 0 * inputs["A"]}))


@both_devices
def test_a_gradient_that_is_a_zero_tensor(backend):
    inputs = float32_inputs(backend)
    adapter.ssd(**inputs | {"x": inputs["x"].requires_grad_()})[0].sgn().sum().backward()
    assert not inputs["x"].grad.any()


def test_a_negated_view_is_not_written():
    inputs = float32_inputs("cpu")
    with pytest.raises(ArgumentError, match="out is read-only"):
        ssdnumba.ssd(**inputs, out=negated(inputs["x"]))


@every_entry_point
def test_meta_tensors_give_shapes(function):
    inputs = float32_inputs("cpu")
    for got, want in zip(function({name: t.to("meta") for name, t in inputs.items()}), function(inputs), strict=True):
        assert (got is want is None) or (got.is_meta, got.shape, got.dtype) == (True, want.shape, want.dtype)


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group("fake", rank=0, world_size=1, store=dist.HashStore())
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def freed(tensor):
    """As FSDP leaves a parameter between its uses: an offset into no storage."""
    view = torch.cat([tensor, tensor])[len(tensor) :]
    view.untyped_storage().resize_(0)
    return view


@every_entry_point
@pytest.mark.parametrize("kind", ["DTensor", "freed", "meta"])
def test_the_rest_is_refused_by_name(function, kind, mesh):
    inputs = float32_inputs("cpu")
    wrap = {
        "DTensor": lambda t: DTensor.from_local(t, mesh, [Replicate()]),
        "freed": freed,
        "meta": lambda t: t.to("meta"),
    }
    with pytest.raises(SSDError, match=r"^D "):
        function(inputs | {"D": wrap[kind](inputs["D"])})


@pytest.mark.parametrize("watcher", ["fake results", "fake inputs", "jit"])
def test_a_core_call_that_a_trace_would_miss_is_refused(watcher):
    a, mode = torch.ones(3), FakeTensorMode(allow_non_fake_inputs=True)
    ssdnumba.cumsum(a)  # a plan that is at hand must not let it through
    with pytest.raises(SSDError), mode if watcher == "fake results" else contextlib.nullcontext():
        if watcher == "jit":
            torch.jit.trace(lambda a: ssdnumba.cumsum(a), a)
        ssdnumba.cumsum(mode.from_tensor(a) if watcher == "fake inputs" else a)


@both_devices
def test_without_torchs_private_functions(backend, request):
    def train():
        y, _ = adapter.ssd(**inputs | {"x": (x := inputs["x"].detach().requires_grad_())})
        return y, *torch.autograd.grad(y.sum(), x), *step_of(adapter)(inputs)

    inputs = float32_inputs(backend)
    want = train()
    request.addfinalizer(torch_framework.shortcuts.cache_clear)
    torch_framework.shortcuts.cache_clear()
    with (
        mock.patch.object(torch_framework, "_private", lambda _, public: public),
        mock.patch.multiple(operators, _count_modes=lambda: 1, in_transform=lambda: True),
        mock.patch.object(autograd, "in_transform", lambda: True),
    ):
        assert_equal(train(), want)
