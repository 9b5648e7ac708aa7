"""What the forward and the backward share: a block's part of a group, and sums over the block."""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.memory import global_float, prefetch, set_shared_float, shared_float, shared_memory
from ssdnumba.dsl.ptx.registers import Floats
from ssdnumba.dsl.tiles.elements import load_or_zero
from ssdnumba.dsl.tiles.sizes import WARP
from ssdnumba.dsl.tiles.tensor import Tensor
from ssdnumba.dsl.tiles.vectors import fetch_vector, store_values, value_of
from ssdnumba.dsl.tiles.warp_sums import sum_lanes
from ssdnumba.ops.rmsnorm.kernels.config import Norm, NormInputs


class Task(NamedTuple):
    run: int  # of rows
    first_row: int
    stop_row: int
    channel: int  # the group's first
    part: int


class Row(NamedTuple):
    outer: int
    inner: int
    is_live: bool


@device
def task_of_block(inputs: NormInputs) -> Task:
    rest, part = cuda.blockIdx.x // inputs.parts, cuda.blockIdx.x % inputs.parts
    run, group = rest // inputs.groups, rest % inputs.groups
    first = run * inputs.rows_per_block
    return Task(run, first, first + min(inputs.rows_per_block, inputs.rows - first), group * inputs.group_size, part)


@device
def row_at(inputs: NormInputs, index: int) -> Row:
    outer, inner = index // inputs.inner, index % inputs.inner
    is_live = not inputs.live.present() or global_float(inputs.live.at(outer, inner, 0, 0)) != 0.0
    return Row(outer, inner, is_live)


@device
def own_part_last(inputs: NormInputs, task: Task, index: int) -> int:
    """So that it is still in registers after the sums."""
    part = task.part + 1 + index
    return part if part < inputs.parts else part - inputs.parts


@device
def column_of(kernel: Norm, part: int, index: int) -> int:
    """Where this thread's vector `index` starts in the group."""
    return ((part * kernel.vectors + index) * cuda.blockDim.x + cuda.threadIdx.x) * kernel.vector.count


@device
def load_parameter(values: Floats, kernel: Norm, inputs: NormInputs, tensor: Tensor, task: Task) -> None:
    for i in unrolled(len(values)):
        column = column_of(kernel, task.part, i // kernel.vector.count) + i % kernel.vector.count
        values[i] = load_or_zero(tensor, task.channel + column, 0, column < inputs.group_size)


@device
def fetch_part(raw: Floats, kernel: Norm, inputs: NormInputs, tensor: Tensor, task: Task, row: Row, part: int) -> None:
    """It also asks L2 for the next row, so that memory stays busy while the block meets."""
    has_next = row.inner + 1 < inputs.inner and row.outer * inputs.inner + row.inner + 1 < task.stop_row
    for index in unrolled(kernel.vectors):
        column = column_of(kernel, part, index)
        address, exists = tensor.at(row.outer, row.inner, task.channel + column, 0), column < inputs.group_size
        fetch_vector(raw, index, kernel.vector, address, tensor.dtype, exists & row.is_live)
        if exists and has_next:
            prefetch(address + tensor.strides[1])


@device
def fetched(raw: Floats, kernel: Norm, tensor: Tensor, i: int) -> float:
    return value_of(raw, i // kernel.vector.count, i % kernel.vector.count, kernel.vector, tensor.dtype)


@device
def store_part(
    tensor: Tensor, kernel: Norm, inputs: NormInputs, task: Task, row: Row, index: int, values: Floats
) -> None:
    column = column_of(kernel, task.part, index)
    address = tensor.at(row.outer, row.inner, task.channel + column, 0)
    store_values(address, kernel.vector, tensor.dtype, column < inputs.group_size, values)


@device
def sum_over_block(row: int, which: int) -> float:
    """Call `share_with_block` for each sum, meet, and then call this."""
    address = _place(row, which, cuda.laneid)
    return sum_lanes(shared_float(address) if cuda.laneid < cuda.blockDim.x // WARP else 0.0, 0, 4)


@device
def share_with_block(value: float, row: int, which: int) -> None:
    total = sum_lanes(value, 0, 4)
    if cuda.laneid == 0:
        set_shared_float(_place(row, which, cuda.threadIdx.x // WARP), total)


@device
def _place(row: int, which: int, warp: int) -> int:
    """Rows take turns between two sets, so that one meeting for each is enough."""
    return shared_memory() + 4 * (((row & 1) * 2 + which) * WARP + warp)
