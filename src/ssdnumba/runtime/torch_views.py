"""Reads a torch tensor, whose values are not always the memory at its `data_ptr()`."""

import functools
import sys
from typing import Any

from ssdnumba.dtypes import CPU_FLOATS, INTEGERS, DType
from ssdnumba.errors import ArgumentError, ArgumentTypeError
from ssdnumba.layout import ALIGNMENT, HOST, META, Layout

OPERATORS = "ssdnumba_adapters.torch has the scan, the convolution, the norms, the mixer and their steps as operators"


@functools.cache
def torch_dtypes() -> dict[Any, DType]:
    return {getattr(sys.modules["torch"], dtype.name): dtype for dtype in (*CPU_FLOATS, *INTEGERS)}


def device_of(name: str, device: Any) -> int:
    kind = device.type
    if kind not in ("cuda", "cpu", "meta"):
        raise ArgumentError(f"{name} is on the device {device}; the CPU or a CUDA GPU is needed")
    return int(device.index) if kind == "cuda" else HOST if kind == "cpu" else META


def layout_of(
    name: str, shape: Any, strides: Any, dtype: Any, device: Any, misalignment: int, writable: bool
) -> Layout:
    if dtype not in torch_dtypes():
        raise ArgumentTypeError(f"{name} has dtype {dtype}, which ssdnumba does not take")
    return Layout(tuple(shape), strides, torch_dtypes()[dtype], device_of(name, device), misalignment, writable)


def refuse_tangent(name: str, tensor: Any) -> None:
    if sys.modules["torch"].autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise ArgumentError(f"{name} has a tangent, but ssdnumba has no forward-mode derivative; use reverse mode")


def view(name: str, tensor: Any) -> Any:
    """As `views.View`. What must first be computed is read from a copy, and so cannot be written."""
    torch, writable = sys.modules["torch"], True
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            f"{name} requires a gradient, which this call would lose; detach it or call under torch.no_grad()."
            " Only ssd, conv1d, the norms and mixer are differentiable, as ssdnumba_adapters.torch has them"
        )
    refuse_tangent(name, tensor)
    if torch.jit.is_tracing():
        raise ArgumentTypeError(f"{name} is being traced, and the trace would miss this call; {OPERATORS}")
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    while collectives and isinstance(tensor, collectives.AsyncCollectiveTensor):
        tensor = tensor.wait()
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise ArgumentTypeError(foreign_subclass(name, tensor))
    if tensor.is_neg():
        tensor, writable = tensor.resolve_neg(), False
    if tensor._is_zerotensor():
        tensor, writable = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device), False
    try:
        shape, strides, address = tensor.shape, tensor.stride(), tensor.data_ptr()
        has_memory = tensor.is_meta or 0 in shape or tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError) as error:
        raise ArgumentTypeError(f"{name} has no dense storage ({error}); under torch.func, {OPERATORS}") from error
    if not has_memory:
        raise ArgumentError(f"{name} has shape {tuple(shape)}, but no memory: its storage was freed")
    return (shape, strides, tensor.dtype, tensor.device, address % ALIGNMENT, writable), address, tensor


def foreign_subclass(name: str, tensor: Any) -> str:
    example = f", such as {name}.to_local()" if hasattr(tensor, "to_local") else ""
    return f"{name} is a {type(tensor).__name__}, whose values ssdnumba cannot reach; a plain tensor is needed{example}"
