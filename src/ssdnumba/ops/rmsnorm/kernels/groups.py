"""What the forward and the backward share: a block's part of a group."""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import F32, Pointer, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import opaque
from ssdnumba.dsl.ptx.memory import global_float, global_float_quad_if
from ssdnumba.dsl.ptx.registers import Floats, floats
from ssdnumba.dsl.tiles.elements import load_or_zero
from ssdnumba.dsl.tiles.quads import set_quad
from ssdnumba.dsl.tiles.tensor import Tensor, Vector
from ssdnumba.dsl.tiles.vectors import fetch_vector, store_values, value_of
from ssdnumba.ops.rmsnorm.kernels.config import RESIDUAL, Norm, NormInputs


class Task(NamedTuple):
    run: int  # of rows
    outer: int
    inner: int  # of its first row
    rows: int
    channel: int  # the group's first
    part: int


@device
def parts_of(kernel: Norm, inputs: NormInputs) -> int:
    return inputs.parts if kernel.split else 1


@device
def task_of_block(kernel: Norm, inputs: NormInputs) -> Task:
    rest, part = cuda.blockIdx.x // parts_of(kernel, inputs), cuda.blockIdx.x % parts_of(kernel, inputs)
    run, group = rest // inputs.groups, rest % inputs.groups
    outer, first = run // inputs.runs_in_a_line, run % inputs.runs_in_a_line * inputs.rows_per_block
    return Task(run, outer, first, min(inputs.rows_per_block, inputs.inner - first), group * inputs.group_size, part)


@device
def is_live(inputs: NormInputs, task: Task, row: int) -> bool:
    live = inputs.live
    return not live.present() or global_float(live.at(task.outer, task.inner + row, 0, 0)) != 0.0


@device
def own_part_last(kernel: Norm, inputs: NormInputs, task: Task, index: int) -> int:
    """So that it is still in registers after the sums."""
    if not kernel.split:
        return 0
    part = task.part + 1 + index
    return part if part < inputs.parts else part - inputs.parts


@device
def column_of(kernel: Norm, part: int, index: int) -> int:
    """Where this thread's vector `index` starts in the group."""
    thread = opaque(cuda.threadIdx.x) if kernel.recomputes_addresses else cuda.threadIdx.x
    return ((part * kernel.vectors + index) * cuda.blockDim.x + thread) * kernel.vector.count


@device
def load_parameter(values: Floats, kernel: Norm, inputs: NormInputs, tensor: Tensor, task: Task, part: int) -> None:
    count, are_vectors = kernel.vector.count, kernel.vector.count > 1 and inputs.parameters_are_vectors != 0
    if are_vectors and tensor.dtype == F32.code:
        for quad in unrolled(len(values) // 4):
            column = column_of(kernel, part, 4 * quad // count) + 4 * quad % count
            set_quad(
                values,
                quad,
                global_float_quad_if(column < inputs.group_size, tensor.at(task.channel + column, 0, 0, 0)),
            )
    elif are_vectors:
        raw = floats(kernel.words)
        for index in unrolled(kernel.vectors):
            column = column_of(kernel, part, index)
            address = tensor.at(task.channel + column, 0, 0, 0)
            fetch_vector(raw, index, kernel.vector, address, tensor.dtype, column < inputs.group_size)
        for i in unrolled(len(values)):
            values[i] = value_of(raw, i // count, i % count, kernel.vector, tensor.dtype)
    else:
        for i in unrolled(len(values)):
            column = column_of(kernel, part, i // count) + i % count
            values[i] = load_or_zero(tensor, task.channel + column, 0, column < inputs.group_size)


@device
def _address(kernel: Norm, vector: Vector, tensor: Tensor, task: Task, row: int, part: int, index: int) -> Pointer:
    first = tensor.at(task.outer, task.inner, task.channel + column_of(kernel, part, 0), 0) + row * tensor.strides[1]
    return first + index * cuda.blockDim.x * (tensor.strides[2] if vector.count == 1 else 4 * vector.words)


@device
def fetch_part(
    raw: Floats, kernel: Norm, inputs: NormInputs, tensor: Tensor, task: Task, row: int, part: int, wanted: bool
) -> None:
    """A tensor beside a residual may be absent, and gives zeros."""
    wanted &= kernel.gate != RESIDUAL or tensor.present()
    if kernel.mixes_types and tensor.dtype == F32.code:
        _fetch_as(raw, kernel, kernel.wide_vector, inputs, tensor, task, row, part, wanted)
    else:
        _fetch_as(raw, kernel, kernel.vector, inputs, tensor, task, row, part, wanted)


@device
def _fetch_as(
    raw: Floats,
    kernel: Norm,
    vector: Vector,
    inputs: NormInputs,
    tensor: Tensor,
    task: Task,
    row: int,
    part: int,
    wanted: bool,
) -> None:
    for index in unrolled(kernel.vectors):
        exists = column_of(kernel, part, index) < inputs.group_size
        address = _address(kernel, vector, tensor, task, row, part, index)
        fetch_vector(raw, index, vector, address, tensor.dtype, exists & wanted)


@device
def fetched(raw: Floats, kernel: Norm, tensor: Tensor, i: int) -> float:
    value = value_of(raw, i // kernel.vector.count, i % kernel.vector.count, kernel.vector, tensor.dtype)
    return cuda.selp(tensor.dtype == F32.code, raw[i], value) if kernel.mixes_types else value


@device
def store_part(
    tensor: Tensor, kernel: Norm, inputs: NormInputs, task: Task, row: int, index: int, values: Floats
) -> None:
    wanted = (column_of(kernel, task.part, index) < inputs.group_size) & (kernel.gate != RESIDUAL or tensor.present())
    if kernel.mixes_types and tensor.dtype == F32.code:
        address = _address(kernel, kernel.wide_vector, tensor, task, row, task.part, index)
        store_values(address, kernel.wide_vector, tensor.dtype, wanted, values)
    else:
        address = _address(kernel, kernel.vector, tensor, task, row, task.part, index)
        store_values(address, kernel.vector, tensor.dtype, wanted, values)
