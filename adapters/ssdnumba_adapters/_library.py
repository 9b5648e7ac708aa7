"""How an `ssdnumba::` operator is registered with PyTorch, and when a call may go without it.

They are defined through `Library`, whose dispatch costs a third of `custom_op`'s.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ssdnumba.errors import ArgumentError, ArgumentTypeError, SSDError
from ssdnumba.runtime.torch_views import foreign_subclass, refuse_tangent

library = torch.library.Library("ssdnumba", "DEF")
operators: Any = torch.ops.ssdnumba

_PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None)}
# Skipping the dispatcher halves a call's host time, but only private functions say when that is safe.
# Without them every call is taken to be watched.
_count_modes = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
in_transform = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)


def is_unwatched(tensors: Sequence[Any]) -> bool:
    """Whether these are plain tensors, and nothing traces or transforms operators."""
    return not (
        torch.compiler.is_compiling()
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
        or _count_modes()
        or in_transform()
        or torch.jit.is_tracing()
        or torch.overrides.has_torch_function(tensors)
    )


@contextlib.contextmanager
def naming_subclasses(names: Sequence[str], tensors: Sequence[Any]) -> Iterator[None]:
    """A subclass such as DTensor gets its chance to run the operator. Its own error would name no argument."""
    try:
        yield
    except (RuntimeError, TypeError, AssertionError) as error:
        for name, tensor in zip(names, tensors, strict=False):
            if type(tensor) not in _PLAIN_TYPES and not isinstance(error, SSDError | torch.OutOfMemoryError):
                raise ArgumentTypeError(foreign_subclass(name, tensor)) from error
        raise


def _named_tensors(names: list[str], arguments: tuple[Any, ...]) -> dict[str, Tensor]:
    return {name: value for name, value in zip(names, arguments, strict=False) if isinstance(value, Tensor)}


def _on_one_device(names: list[str], fake: Callable[..., Any], *arguments: Any) -> Any:
    """One meta tensor sends a call here, which must not then return real memory that nothing wrote."""
    tensors = _named_tensors(names, arguments)
    for name, tensor in tensors.items():
        if tensor.device != tensors["x"].device and (tensor.is_floating_point() or not tensor.is_cpu):
            raise ArgumentError(f"{name} is on the device {tensor.device}, but x is on {tensors['x'].device}")
    return fake(*arguments)


def _without_tangents(names: list[str], kernel: Any, keys: Any, *arguments: Any) -> Any:
    """Torch would drop them, and call the derivative zero."""
    for name, tensor in _named_tensors(names, arguments).items():
        refuse_tangent(name, tensor)
    return kernel.call_boxed(keys, *arguments)


def _each_in_turn(operator: Any, info: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[Any, Any]:
    """The rule for `vmap`."""
    pairs = list(zip(arguments, axes, strict=True))
    found = [operator(*(a if axis is None else a.select(axis, i) for a, axis in pairs)) for i in range(info.batch_size)]
    if isinstance(found[0], Tensor):
        return torch.stack(found), 0
    return type(found[0])(map(torch.stack, zip(*found, strict=True))), 0


def register(schema: str, real: Any, fake: Any, backward: Any = None, setup_context: Any = None) -> None:
    name = schema.partition("(")[0]
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, real, "CompositeExplicitAutograd")
    operator = getattr(operators, name).default
    names = [parameter.split()[-1] for parameter in schema[len(name) + 1 :].partition(") ->")[0].split(",")]
    torch.library.register_fake(operator, functools.partial(_on_one_device, names, fake), lib=library)
    if backward is not None:
        torch.library.register_autograd(operator, backward, setup_context=setup_context, lib=library)
    if not schema.endswith("-> ()"):
        torch.library.register_vmap(operator, functools.partial(_each_in_turn, operator), lib=library)
    for key in ("AutogradCPU", "AutogradCUDA"):
        kernel = torch.library.get_kernel(operator, key)
        library.impl(name, functools.partial(_without_tangents, names, kernel), key, with_keyset=True)
