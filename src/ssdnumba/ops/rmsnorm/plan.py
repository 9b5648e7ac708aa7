"""Plans the norm.

Another planner may add the operand `live`, whose rows with 0 are padding, and leave out the backward's weight.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from ssdnumba.dsl.language import ELEMENTS, F32
from ssdnumba.dsl.tiles.sizes import WARP, ceil_div, round_up
from ssdnumba.dsl.tiles.tensor import SCALAR, Vector
from ssdnumba.dtypes import FLOAT32
from ssdnumba.errors import ArgumentTypeError
from ssdnumba.layout import ALIGNMENT
from ssdnumba.ops.rmsnorm import cpu, spec
from ssdnumba.ops.rmsnorm.kernels.config import (
    GATE_FIRST,
    MOST_THREADS,
    NO_GATE,
    NORM_FIRST,
    RESIDUAL,
    BackwardArguments,
    ForwardArguments,
    Norm,
    NormBackward,
    NormForward,
    NormInputs,
)
from ssdnumba.plan.builder import Builder, check_countable
from ssdnumba.plan.catalogue import Example, Model, example, misaligned
from ssdnumba.plan.copies import copy
from ssdnumba.plan.operand import Operand, Operands, common_vector, tensor_of, with_fewer_axes
from ssdnumba.plan.operation import Call, Operation, Verdict, can_start_early, on_any_gpu
from ssdnumba.plan.row_sums import add_rows

WIDEST_WHOLE_GROUP = 16 * MOST_THREADS  # that one block's registers hold, in 16 bits and without a bias
_READ, _WRITTEN = ("x", "z", "dy"), ("out", "total", "rounded_total", "dx", "dz")


@contextmanager
def _as_rows(builder: Builder, operands: Operands) -> Iterator[Operands]:
    """The tensors of x's shape with three axes, through dense copies if their strides need more."""
    given = {name: operands[name] for name in (*_READ, *_WRITTEN) if name in operands}
    if "live" in operands:
        given["live"] = operands["live"].unflattened(operands["live"].shape[-1], 1)
    dense = {}
    if len(with_fewer_axes(given)["x"].shape) > 3:
        dense = {name: builder.scratch(each.shape, each.dtype) for name, each in given.items() if not each.is_dense}
    for name in (name for name in _READ if name in dense):
        copy(builder, f"copy of {name} from strides {given[name].strides}", given[name], dense[name])
    check_countable(math.prod(given["x"].shape[:-1]), "rows")
    rows = {name: operand.with_rank(3) for name, operand in with_fewer_axes(given | dense).items()}
    order = (1, 0, 2) if rows["x"].shape[0] > rows["x"].shape[1] else (0, 1, 2)  # a block walks along the second axis
    yield {name: operand.permuted(*order) for name, operand in rows.items()}
    for name in (name for name in _WRITTEN if name in dense):
        copy(builder, f"copy of {name} to strides {given[name].strides}", dense[name], given[name])


def _group_size(call: Call) -> int:
    return int(call.options.group_size or call.sizes["channels"])


def _vector_beside_a_residual(tensors: list[Operand], channels: int) -> Vector:
    """Four values, so that a warp's accesses are whole lines in 16 bits and in float32."""
    narrow = {each.dtype for each in tensors} - {FLOAT32}
    fits = len(narrow) < 2 and all(common_vector([each], 4, channels) != SCALAR for each in tensors)
    return Vector(ELEMENTS[next(iter(narrow), FLOAT32)], 4) if fits else SCALAR


def _variant(call: Call, rows: Operands, adds: bool) -> tuple[Vector, int, bool, bool]:
    tensors = [operand for name, operand in rows.items() if name != "live"]
    group_size, biased = _group_size(call), "bias" in call.operands
    if adds:
        vector, gate = _vector_beside_a_residual(tensors, group_size), RESIDUAL
    else:
        vector = common_vector(tensors, ALIGNMENT // rows["x"].dtype.itemsize, group_size)
        gate = NO_GATE if "z" not in rows else NORM_FIRST if call.options.norm_before_gate else GATE_FIRST
    return vector, gate, biased, biased or vector.element == F32 or group_size > WIDEST_WHOLE_GROUP


class _Grid(NamedTuple):
    inputs: NormInputs
    runs: int  # of rows, each of which has a block for each part of each group
    threads: int

    def launch(self, builder: Builder, kernel: Norm, arguments: ForwardArguments | BackwardArguments) -> None:
        purpose = f"groups of {self.inputs.group_size} channels, {kernel.vector.count} at a time"
        builder.launch(purpose, kernel, self.runs * self.inputs.groups * self.inputs.parts, arguments, self.threads)


def _grid(builder: Builder, call: Call, rows: Operands, kernel: Norm) -> _Grid:
    outer, inner, channels = rows["x"].shape
    group_size, rows_per_block = _group_size(call), 1
    groups, parts = channels // group_size, ceil_div(group_size, MOST_THREADS * kernel.values.count)
    threads = round_up(ceil_div(group_size, parts * kernel.values.count), WARP)
    if isinstance(kernel, NormBackward):  # one wave of blocks, since each leaves a share of dweight
        runs = builder.gpu.multiprocessors * (kernel.threads // threads) // (groups * parts)
        rows_per_block = max(1, ceil_div(inner, max(1, runs // max(1, outer))))
    parameters = [call.operands[name] for name in ("weight", "bias") if name in call.operands]
    are_vectors = bool(parameters) and all(
        ELEMENTS[p.dtype] in (kernel.vector.element, F32) and p.is_vectorisable(0) for p in parameters
    )
    tensors = rows["x"], rows.get("z"), call.operands.get("weight"), call.operands.get("bias"), rows.get("live")
    sizes = inner, ceil_div(inner, rows_per_block), rows_per_block, group_size, groups, parts
    inputs = NormInputs._make((*map(tensor_of, tensors), call.options.eps, int(are_vectors), *sizes))
    return _Grid(inputs, outer * inputs.runs_in_a_line, threads)


def plan_forward(builder: Builder, call: Call, adds: bool = False) -> Verdict:
    if builder.on_cpu:
        builder.call_on_host(cpu.add_forward if adds else cpu.forward, call.operands, call.options)
    elif call.operands["x"].size:
        with _as_rows(builder, call.operands) as rows:
            kernel = NormForward(*_variant(call, rows, adds), can_start_early(builder))
            is_small = rows["x"].size <= builder.gpu.multiprocessors * call.sizes["channels"]
            if adds and is_small and call.sizes["channels"] <= WIDEST_WHOLE_GROUP // 2:
                # With few rows the time is one thread's, and that variant gives each fewer values.
                kernel = replace(kernel, split=True)
            grid = _grid(builder, call, rows, kernel)
            results = (tensor_of(rows.get(name)) for name in ("out", "total", "rounded_total"))
            grid.launch(builder, kernel, ForwardArguments(grid.inputs, *results))
    return on_any_gpu(builder, call)


def plan_backward(builder: Builder, call: Call, adds: bool = False) -> Verdict:
    if builder.on_cpu:
        builder.call_on_host(cpu.add_backward if adds else cpu.backward, call.operands, call.options)
    elif channels := call.sizes["channels"]:
        with _as_rows(builder, call.operands) as rows:
            kernel = NormBackward(*_variant(call, rows, adds))
            grid = _grid(builder, call, rows, kernel)
            shares = {name: builder.scratch((grid.runs, channels), FLOAT32) for name in ("dweight", "dbias")}
            tensors = rows["dy"], rows["dx"], rows.get("dz"), *shares.values()
            grid.launch(builder, kernel, BackwardArguments(grid.inputs, *map(tensor_of, tensors)))
        if wanted := {name: share for name, share in shares.items() if name in call.operands}:
            add_rows(builder, wanted, call.operands, grid.runs)
    return on_any_gpu(builder, call)


def _as_a_norm(builder: Builder, call: Call, **names: str) -> Call:
    """With the residual in z's place."""
    for option, value in call.options._asdict().items():
        if value == "float64" and not builder.on_cpu:
            raise ArgumentTypeError(f"{option} is float64; on a GPU bfloat16, float16 or float32 is needed")
    operands = {names.get(name, name): operand for name, operand in call.operands.items()}
    return Call(operands, call.sizes, spec.NormOptions(call.options.eps, backend=call.options.backend))


def plan_add(builder: Builder, call: Call) -> Verdict:
    return plan_forward(builder, _as_a_norm(builder, call, residual="z"), adds=True)


def plan_add_backward(builder: Builder, call: Call) -> Verdict:
    norm = _as_a_norm(builder, call, total="x", rounded_total="x", dtotal="z", dresidual="dz")
    return plan_backward(builder, norm, adds=True)


ADD_RMSNORM_BACKWARD = Operation(spec.ADD_BACKWARD, plan_add_backward)
_SAVING = Operation(spec.ADD_SAVING, plan_add, Operation(spec.ADD_FROM_SAVED, plan_add_backward))
ADD_RMSNORM = Operation(spec.ADD, plan_add, ADD_RMSNORM_BACKWARD, saving=_SAVING)
RMSNORM_BACKWARD = Operation(spec.BACKWARD, plan_backward)
RMSNORM = Operation(spec.FORWARD, plan_forward, RMSNORM_BACKWARD)


def rmsnorm_examples(model: Model) -> Iterator[Example]:
    operations = RMSNORM, *[RMSNORM_BACKWARD] * model.backward
    optional, widths = ((), ("z",), ("bias",), ("z", "bias")), (8, 2 * WIDEST_WHOLE_GROUP)
    for operation, names, channels, order in itertools.product(operations, optional, widths, (False, True)):
        sizes, dtypes = {"...": 1, "channels": channels}, dict.fromkeys(names, model.dtype)
        yield from (call := example(operation, sizes, model.dtype, dtypes, norm_before_gate=order), misaligned(call))


def add_rmsnorm_examples(model: Model) -> Iterator[Example]:
    operations = ADD_RMSNORM, *[ADD_RMSNORM_BACKWARD] * model.backward
    widths = WIDEST_WHOLE_GROUP, 2 * WIDEST_WHOLE_GROUP
    for operation, names, channels in itertools.product(operations, ((), ("bias",)), widths):
        call = example(operation, {"...": 1, "channels": channels}, model.dtype, dict.fromkeys(names, model.dtype))
        yield from (call, misaligned(call))
