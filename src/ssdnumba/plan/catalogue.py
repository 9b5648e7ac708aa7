"""The public functions' operations, and calls that between them reach every kernel that a planner can choose."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ssdnumba.dsl.language import ELEMENTS, F32, Function, Kernel
from ssdnumba.dtypes import FLOAT32, INT32, DType
from ssdnumba.layout import Layout, Layouts, dense_strides
from ssdnumba.plan.kernels.config import Repack
from ssdnumba.plan.operation import Operation
from ssdnumba.runtime.driver import Gpu
from ssdnumba.runtime.plan import Plan
from ssdnumba.spec.op_spec import Sizes


class Model(NamedTuple):
    """What `precompile` is told. Batch, length, head counts, packing and strides may be anything."""

    dtype: DType
    headdim: int
    dstate: int
    backward: bool = False
    chunked: bool = False
    width: int = 4  # of the convolution
    mamba3: bool = False


class Example(NamedTuple):
    operation: Operation
    layouts: Layouts
    options: Any


Examples = Callable[[Model], Iterable[Example]]

OPERATIONS: dict[Callable[..., Any], Operation] = {}
_EXAMPLES: list[Examples] = []
CHECKPOINTS = {"final_state": FLOAT32} | dict.fromkeys(
    ("state_indices", "checkpoint_offsets", "checkpoint_indices"), INT32
)


def public(operation: Operation, examples: Examples | None = None) -> Callable[[Function], Function]:
    """Makes a function known to `explain`, `precompile` and the adapters."""

    def register(function: Function) -> Function:
        OPERATIONS[function] = operation
        _EXAMPLES.extend([examples] if examples else [])
        return function

    return register


def precompiled(examples: Examples) -> Callable[[Function], Function]:
    """For a class, whose methods are no functions of `OPERATIONS`."""
    _EXAMPLES.append(examples)
    return lambda unchanged: unchanged


def example(
    operation: Operation, sizes: Sizes, dtype: DType, dtypes: Mapping[str, DType] | None = None, **options: Any
) -> Example:
    """A call on dense tensors: those that are required, and those that `dtypes` names."""
    spec, layouts, dtypes = operation.spec, {}, dtypes or {}
    for name, arg in spec.args.items():
        if name in dtypes or not arg.optional:
            axes = (arg.axes or spec.args[arg.like].axes).split("|")[0].split()
            shape = tuple(sizes[axis] for axis in axes)
            layouts[name] = Layout(shape, dense_strides(shape), dtypes.get(name, dtype), 0, 0, True)
    return Example(operation, layouts, spec.read_options(options))


def misaligned(call: Example) -> Example:
    layouts = {name: layout._replace(misalignment=layout.dtype.itemsize) for name, layout in call.layouts.items()}
    return call._replace(layouts=layouts)


def time_fastest(call: Example, *names: str) -> Example:
    layouts = dict(call.layouts)
    for name in layouts.keys() & {*names}:
        batch, seqlen, *others = layouts[name].shape
        per_row, *strides, _ = dense_strides((batch, *others, seqlen))
        layouts[name] = layouts[name]._replace(strides=(per_row, 1, *strides))
    return call._replace(layouts=layouts)


def kernels_of(plans: Iterable[Plan]) -> list[Kernel]:
    """With those that their calls may pick at other lengths."""
    return list(dict.fromkeys(kernel for plan in plans for kernel in (*plan.kernels, *plan.alternatives)))


def kernels_for(model: Model, capability: tuple[int, int]) -> list[Kernel]:
    gpu = Gpu("any", capability, multiprocessors=132)
    calls = (call for examples in _EXAMPLES for call in examples(model))
    kernels = kernels_of(call.operation.plan(call.layouts, call.options, gpu) for call in calls)
    # Any planner may copy a tensor or a float32 sum, depending on strides that no example need foresee.
    copies = itertools.starmap(Repack, itertools.product((ELEMENTS[model.dtype], F32), repeat=2))
    return list(dict.fromkeys([*kernels, *copies]))
