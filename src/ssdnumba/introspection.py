"""`explain` and `precompile`: what calls would do, and building their kernels ahead."""

import inspect
import itertools
import logging
import re
import sys
from collections.abc import Sequence
from typing import Any

from ssdnumba.dsl.language import Kernel
from ssdnumba.dtypes import GPU_FLOATS
from ssdnumba.errors import ArgumentError, ArgumentTypeError
from ssdnumba.ops.pool.api import MixerPool, explain_method
from ssdnumba.ops.scan.api import ssd
from ssdnumba.plan.catalogue import OPERATIONS, Model, kernels_for, kernels_of
from ssdnumba.runtime import cache
from ssdnumba.runtime.call import plan_call
from ssdnumba.runtime.driver import OLDEST_CAPABILITY, current_device, gpu_at
from ssdnumba.runtime.loader import load
from ssdnumba.runtime.plan import Plan
from ssdnumba.spec.options import read_dtype


def explain(*arguments: Any, **keywords: Any) -> Plan:
    """What `ssd` would do with these arguments. Nothing is compiled, allocated or run.

    For another function, or a method of a pool, pass that first: `explain(ssd_step, state, x, ...)`.
    """
    if arguments and inspect.ismethod(arguments[0]) and isinstance(arguments[0].__self__, MixerPool):
        return explain_method(*arguments, **keywords)
    function: Any = ssd
    if arguments and inspect.isfunction(arguments[0]):
        function, arguments = arguments[0], arguments[1:]
    if function not in OPERATIONS:
        raise ArgumentTypeError(f"explain() got {function.__name__}, which is not one of ssdnumba's core functions")
    try:
        bound = inspect.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        raise ArgumentTypeError(f"explain() takes the arguments of {function.__name__}(), but {error}") from error
    bound.apply_defaults()
    return plan_call(OPERATIONS[function], bound.arguments)


def read_architecture(name: str) -> tuple[int, int]:
    match = re.fullmatch(r"sm_(\d+)(\d)a?", str(name))
    if not match or (capability := (int(match[1]), int(match[2]))) < OLDEST_CAPABILITY:
        raise ArgumentError(f"{name!r} is not an architecture from sm_80 on, such as sm_90")
    return capability


def _each(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | range) else [value]


def kernels_of_models(
    headdim: Any,
    dstate: Any,
    dtype: Any,
    backward: bool,
    chunked: bool,
    capability: tuple[int, int],
    width: Any = 4,
    mamba3: bool = False,
) -> list[Kernel]:
    for name, sizes in (("headdim", headdim), ("dstate", dstate), ("width", width)):
        if not all(isinstance(size, int) and size > 0 for size in _each(sizes)):
            raise ArgumentError(f"{name} is {sizes!r}; positive integers are needed")
    models = itertools.product(
        [read_dtype("dtype", each, GPU_FLOATS) for each in _each(dtype)],
        _each(headdim),
        _each(dstate),
        [backward],
        [chunked],
        _each(width),
        [mamba3],
    )
    return list(dict.fromkeys(k for model in models for k in kernels_for(Model(*model), capability)))


def kernels_like(plans: Any) -> list[Kernel]:
    if not all(isinstance(plan, Plan) for plan in _each(plans)):
        raise ArgumentTypeError(f"like is {plans!r}; plans from explain() are needed")
    return kernels_of(_each(plans))


def _default_device() -> int:
    """Torch's current device has no context until it is used."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return current_device() or 0


def precompile(
    headdim: int | Sequence[int] = 64,
    dstate: int | Sequence[int] = 128,
    dtype: Any = "bfloat16",
    *,
    width: int | Sequence[int] = 4,
    backward: bool = False,
    chunked: bool = False,
    mamba3: bool = False,
    arch: str | None = None,
    device: int | None = None,
    jobs: int | None = None,
    like: Sequence[Plan] | None = None,
) -> int:
    """Build every kernel that calls of these sizes can need, in parallel. Returns how many there are.

    Afterwards no length, batch size, head count or packing compiles anything.

    Args:
        headdim: one size or several. So are `dstate` and `dtype`, which may be a name or any framework's.
        width: the convolution's.
        backward: also the kernels for training.
        chunked: also those of `ssd_chunked`.
        mamba3: also those of Mamba-3.
        arch: such as "sm_90", to fill the cache without a GPU. By default the kernels are built for the GPU
            `device` and loaded onto it, so that no later call waits for that either.
        device: by default the current one.
        jobs: processes. By default, one for each core.
        like: plans from `explain`, in place of the sizes. It then builds only what those calls need. For `ssd`,
            `conv1d`, `rmsnorm` and `mixer` that covers any other length and number of sequences.
    """
    if arch is None:
        device = _default_device() if device is None else device
        capability = gpu_at(device).capability
    else:
        device, capability = None, read_architecture(arch)
    if like is None:
        kernels = kernels_of_models(headdim, dstate, dtype, backward, chunked, capability, width, mamba3)
    else:
        kernels = kernels_like(like)
    if arch is not None:
        cache.check_writable()
    for _ in cache.cubins_for(kernels, capability, jobs, logging.INFO):
        pass
    if device is not None:
        load(kernels, device)
    return len(kernels)
