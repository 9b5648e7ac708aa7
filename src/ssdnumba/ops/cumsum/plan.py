"""Plans `cumsum`."""

import math
from collections.abc import Iterator

from ssdnumba.dsl.tiles.sizes import WARP, ceil_div, round_up
from ssdnumba.dsl.tiles.tensor import ABSENT
from ssdnumba.dtypes import FLOAT64
from ssdnumba.ops.cumsum.cpu import running_sums
from ssdnumba.ops.cumsum.kernels.config import Cumsum, CumsumArguments
from ssdnumba.ops.cumsum.spec import SUMS
from ssdnumba.plan.builder import Builder, check_countable
from ssdnumba.plan.catalogue import Example, Model, example
from ssdnumba.plan.operand import Operand, tensor_of, with_fewer_axes
from ssdnumba.plan.operation import Call, Operation, Verdict, on_any_gpu

RANK = 4
WARPS_PER_SM = 32
SHORTEST_SEGMENT = 2048  # below this a second launch costs more than it saves


def _sum_rows(builder: Builder, source: Operand, target: Operand) -> None:
    if len(source.shape) > RANK:
        for index in range(source.shape[0]):
            _sum_rows(builder, source.indexed(index), target.indexed(index))
        return
    source, target = source.with_rank(RANK), target.with_rank(RANK)
    rows, length = math.prod(source.shape[:-1]), source.shape[-1]
    check_countable(max(rows, length), "rows or values in a row")
    wanted = max(1, builder.gpu.multiprocessors * WARPS_PER_SM // rows)
    segment_length = round_up(max(SHORTEST_SEGMENT, ceil_div(length, wanted)), Cumsum.warp_values)
    segments = ceil_div(length, segment_length)
    totals = builder.scratch((rows, segments), FLOAT64).address if segments > 1 else 0
    row_sizes = source.shape[1], source.shape[2]
    arguments = CumsumArguments(
        tensor_of(source), tensor_of(target), totals, row_sizes, rows, length, segments, segment_length
    )
    blocks = ceil_div(rows * segments, Cumsum.threads // WARP)
    if segments > 1:
        builder.launch("each segment's total", Cumsum(), blocks, arguments._replace(target=ABSENT))
    builder.launch("the running sums", Cumsum(), blocks, arguments)


def plan_cumsum(builder: Builder, call: Call) -> Verdict:
    if builder.on_cpu:
        builder.call_on_host(running_sums, call.operands)
    elif call.operands["a"].size:
        _sum_rows(builder, *with_fewer_axes(call.operands).values())
    return on_any_gpu(builder, call)


CUMSUM = Operation(SUMS, plan_cumsum)


def cumsum_examples(model: Model) -> Iterator[Example]:
    yield example(CUMSUM, {"...": 1, "length": 1}, model.dtype)
