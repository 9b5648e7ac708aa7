"""Torch's stream and allocator, and the quick way to read its plain tensors."""

import functools
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ssdnumba.dtypes import DType
from ssdnumba.errors import ArgumentError
from ssdnumba.layout import ALIGNMENT, HOST, dense_strides
from ssdnumba.runtime.frameworks import Framework, Pointers, Tensors
from ssdnumba.runtime.torch_views import OPERATORS
from ssdnumba.runtime.views import Description

# A tensor with no memory has its storage offset for an address. Most allocators' addresses lie past any offset.
_PAST_ANY_OFFSET = 1 << 40
_WIDEST_ITEM = 8


class Shortcuts(NamedTuple):
    """Private functions that each save 1 to 3 us of a call, or public ones where torch has dropped them."""

    current_stream: Callable[[int], int]
    current_device: Callable[[], int]
    empty_on_current_device: Callable[[Any, Any, Any], Any]
    compile_hook: Callable[[], Any]  # None if `torch.compile` is not watching frames


def _private(path: str, public: Any) -> Any:
    try:
        return operator.attrgetter(path)(sys.modules["torch"]._C)
    except AttributeError:
        return public


@functools.cache
def shortcuts() -> Shortcuts:
    torch = sys.modules["torch"]
    return Shortcuts(
        _private("_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream),
        _private("_cuda_getDevice", torch.cuda.current_device),
        _private(
            "_dynamo.guards._empty_strided_cuda", lambda shape, _, dtype: torch.empty(shape, dtype=dtype, device="cuda")
        ),
        _private("_dynamo.eval_frame.get_eval_frame_callback", lambda: True),
    )


@functools.lru_cache(1024)
def _in_torch_terms(shape: tuple[int, ...], dtype: DType) -> tuple[tuple[int, ...], Any]:
    """A dense tensor's strides, and its dtype."""
    return dense_strides(shape), getattr(sys.modules["torch"], dtype.name)


def torch_stream(handle: int, device: Any) -> Any:
    cuda = sys.modules["torch"].cuda
    return cuda.ExternalStream(handle, device) if handle else cuda.default_stream(device)


class Torch(Framework):
    def __init__(self, device: int, stream: int | None) -> None:
        torch, short = sys.modules["torch"], shortcuts()
        current = short.current_stream(device) if device >= 0 else 0
        self._torch, self._shortcuts = torch, short
        self.device, self.owners, self.borrows = device, [], False
        self.stream = current if stream is None or device < 0 else stream
        self._on_current_stream = self.stream == current

    def frees_in_stream_order(self, tensor: Any) -> bool:
        return isinstance(tensor, self._torch.Tensor)

    def read(self, names: Iterable[str], tensors: Tensors) -> tuple[list[Description], Pointers]:
        torch = self._torch
        has_no_tangents = getattr(torch.autograd.forward_ad, "_current_level", 0) < 0
        if self._on_current_stream and has_no_tangents and not torch.jit.is_tracing():
            try:
                return self._read_quickly(names, tensors)
            except RuntimeError:  # from a tensor without dense storage, which the careful way names
                pass
        found = super().read(names, tensors)
        for owner in () if self._on_current_stream else self.owners:
            if isinstance(owner, torch.Tensor) and owner.is_cuda:
                owner.record_stream(torch_stream(self.stream, self.device))
        return found

    def _read_quickly(self, names: Iterable[str], tensors: Tensors) -> tuple[list[Description], Pointers]:
        torch, descriptions, pointers = self._torch, [], {}
        plain, parameter, tracks_gradients = torch.Tensor, torch.nn.Parameter, torch.is_grad_enabled()
        for name in names:
            if (t := tensors.get(name)) is None:
                continue
            if (
                (type(t) is plain or type(t) is parameter)
                and not (t.is_neg() or (tracks_gradients and t.requires_grad))
                and ((address := t.data_ptr()) > _PAST_ANY_OFFSET or address > _WIDEST_ITEM * t.storage_offset())
            ):
                descriptions.append((t.shape, t.stride(), t.dtype, t.device, address % ALIGNMENT, True))
            else:
                description, address, owner = self.view(name, t)
                descriptions.append(description)
                self.owners.append(owner)
            pointers[name] = address
        return descriptions, pointers

    def empty(self, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        torch, (strides, torch_dtype) = self._torch, _in_torch_terms(shape, dtype)
        if self._on_current_stream and self.device >= 0 and self.device == self._shortcuts.current_device():
            tensor = self._shortcuts.empty_on_current_device(shape, strides, torch_dtype)
        elif self.device < 0:
            tensor = torch.empty(shape, dtype=torch_dtype, device="cpu" if self.device == HOST else "meta")
        else:
            with torch.cuda.stream(torch_stream(self.stream, self.device)):
                tensor = torch.empty(shape, dtype=torch_dtype, device=self.device)
        if type(tensor) is not torch.Tensor:
            raise ArgumentError(f"a torch mode makes each result a {type(tensor).__name__}; {OPERATORS}")
        return tensor, tensor.data_ptr()

    def memory_error(self, cause: str) -> Exception:
        """Libraries that retry with a smaller batch look for the first words."""
        error: Exception = self._torch.OutOfMemoryError(f"CUDA out of memory. In ssdnumba, {cause}")
        return error
