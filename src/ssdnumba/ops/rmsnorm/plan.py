"""Plans the norm.

Another planner may add the operand `live`, whose rows with 0 are padding, and leave out the backward's weight.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from ssdnumba.dsl.tiles.sizes import WARP, ceil_div, round_up
from ssdnumba.dsl.tiles.tensor import Vector
from ssdnumba.dtypes import FLOAT32
from ssdnumba.layout import ALIGNMENT
from ssdnumba.ops.rmsnorm import cpu, spec
from ssdnumba.ops.rmsnorm.kernels.config import (
    GATE_FIRST,
    NO_GATE,
    NORM_FIRST,
    BackwardArguments,
    ForwardArguments,
    Norm,
    NormBackward,
    NormForward,
    NormInputs,
)
from ssdnumba.plan.builder import INDEX_LIMIT, Builder, check_countable
from ssdnumba.plan.catalogue import Example, Model, example, misaligned
from ssdnumba.plan.copies import copy
from ssdnumba.plan.operand import Operands, common_vector, tensor_of, with_fewer_axes
from ssdnumba.plan.operation import Call, Operation, Verdict, can_start_early, on_any_gpu
from ssdnumba.plan.row_sums import add_rows

FORWARD_ROWS = 8  # of a block, which loads the weights once
FORWARD_WARPS_PER_SM = 64  # fewer rows to a block until there are this many warps
BACKWARD_WARPS_PER_SM = 16  # that its registers allow. Every block stays to the end, and leaves one share of dweight
_READ, _WRITTEN = ("x", "z", "dy"), ("out", "dx", "dz")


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
    yield {name: operand.with_rank(3) for name, operand in with_fewer_axes(given | dense).items()}
    for name in (name for name in _WRITTEN if name in dense):
        copy(builder, f"copy of {name} to strides {given[name].strides}", dense[name], given[name])


def _variant(call: Call, rows: Operands) -> tuple[Vector, int, bool]:
    tensors = [operand for name, operand in rows.items() if name != "live"]
    vector = common_vector(
        tensors, ALIGNMENT // rows["x"].dtype.itemsize, call.options.group_size or call.sizes["channels"]
    )
    gate = NO_GATE if "z" not in rows else NORM_FIRST if call.options.norm_before_gate else GATE_FIRST
    return vector, gate, "bias" in call.operands


def _inputs(call: Call, rows: Operands, kernel: Norm, warps: int, most_rows: int) -> tuple[NormInputs, int]:
    """With the threads of a block. It aims at `warps` warps over the GPU."""
    outer, inner, channels = rows["x"].shape
    check_countable(outer * inner, "rows")
    group_size = call.options.group_size or channels
    parts = ceil_div(group_size, kernel.threads * kernel.values.count)
    threads = round_up(ceil_div(group_size, parts * kernel.values.count), WARP)
    runs = max(1, warps // (threads // WARP * parts * (channels // group_size)))
    tensors = rows["x"], rows.get("z"), call.operands.get("weight"), call.operands.get("bias"), rows.get("live")
    rows_per_block = max(1, min(most_rows, ceil_div(outer * inner, runs)))
    sizes = inner, outer * inner, rows_per_block, group_size, channels // group_size, parts
    return NormInputs._make((*map(tensor_of, tensors), call.options.eps, *sizes)), threads


def _launch(builder: Builder, kernel: Norm, threads: int, arguments: ForwardArguments | BackwardArguments) -> None:
    inputs = arguments.inputs
    blocks = ceil_div(inputs.rows, inputs.rows_per_block) * inputs.groups * inputs.parts
    purpose = f"groups of {inputs.group_size} channels, {kernel.vector.count} at a time"
    builder.launch(purpose, kernel, blocks, arguments, threads)


def plan_forward(builder: Builder, call: Call) -> Verdict:
    if builder.on_cpu:
        builder.call_on_host(cpu.forward, call.operands, call.options)
    elif call.operands["x"].size:
        with _as_rows(builder, call.operands) as rows:
            kernel = NormForward(*_variant(call, rows), can_start_early(builder))
            inputs, threads = _inputs(
                call, rows, kernel, builder.gpu.multiprocessors * FORWARD_WARPS_PER_SM, FORWARD_ROWS
            )
            _launch(builder, kernel, threads, ForwardArguments(inputs, tensor_of(rows["out"])))
    return on_any_gpu(builder, call)


def plan_backward(builder: Builder, call: Call) -> Verdict:
    if builder.on_cpu:
        builder.call_on_host(cpu.backward, call.operands, call.options)
    elif call.sizes["channels"]:
        with _as_rows(builder, call.operands) as rows:
            kernel = NormBackward(*_variant(call, rows))
            block_warps = _inputs(call, rows, kernel, 1, 1)[1] // WARP
            warps = builder.gpu.multiprocessors * (BACKWARD_WARPS_PER_SM // block_warps * block_warps)
            inputs, threads = _inputs(call, rows, kernel, warps, INDEX_LIMIT)
            runs = ceil_div(inputs.rows, inputs.rows_per_block)
            shares = {name: builder.scratch((runs, call.sizes["channels"]), FLOAT32) for name in ("dweight", "dbias")}
            tensors = rows["dy"], rows["dx"], rows.get("dz"), *shares.values()
            _launch(builder, kernel, threads, BackwardArguments(inputs, *map(tensor_of, tensors)))
        if wanted := {name: share for name, share in shares.items() if name in call.operands}:
            add_rows(builder, wanted, call.operands, runs)
    return on_any_gpu(builder, call)


RMSNORM_BACKWARD = Operation(spec.BACKWARD, plan_backward)
RMSNORM = Operation(spec.FORWARD, plan_forward, RMSNORM_BACKWARD)


def rmsnorm_examples(model: Model) -> Iterator[Example]:
    operations = RMSNORM, *[RMSNORM_BACKWARD] * model.backward
    for operation, z, bias, order in itertools.product(operations, ((), ("z",)), ((), ("bias",)), (False, True)):
        call = example(
            operation,
            {"...": 1, "channels": 8},
            model.dtype,
            dict.fromkeys(z + bias, model.dtype),
            norm_before_gate=order,
        )
        yield from (call, misaligned(call))
