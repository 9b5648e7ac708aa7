"""Plans `cumsum`."""

import math

from ssdnumba.dtypes import FLOAT32, FLOAT64
from ssdnumba.errors import ArgumentError, ArgumentTypeError
from ssdnumba.kernels.variants import Cumsum, CumsumArguments
from ssdnumba.layout import Layouts
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.operand import Operand, tensor_of
from ssdnumba.plan.plan import Plan, Results, check_countable
from ssdnumba.problem import Options, check_tensors, expect
from ssdnumba.runtime.driver import Gpu
from ssdnumba.tiles.sizes import WARP, ceil_div, round_up
from ssdnumba.tiles.tensor import ABSENT

RANK = 4
WARPS_PER_SM = 32
SHORTEST_SEGMENT = 2048  # below this a second launch costs more than it saves


def _fewer_axes(source: Operand, target: Operand) -> tuple[Operand, Operand]:
    for axis in reversed(range(len(source.shape) - 2)):
        merged_source, merged_target = source.merged(axis), target.merged(axis)
        if merged_source and merged_target:
            source, target = merged_source, merged_target
    return source, target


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


def plan_cumsum(layouts: Layouts, _: Options, gpu: Gpu | None) -> Plan:
    check_tensors(layouts, ("a",))
    shape = layouts["a"].shape
    if not shape:
        raise ArgumentError("a has shape (); at least one axis is needed")
    expect(layouts, "out", "a's shape", shape)
    if "out" in layouts and layouts["out"].dtype != FLOAT32:
        raise ArgumentTypeError(f"out has dtype {layouts['out'].dtype}; float32 is needed")
    results: Results = {} if "out" in layouts else {"out": (shape, FLOAT32)}
    if gpu is None:
        return Plan("cpu", "a is on the CPU", results=results)
    builder = Builder(gpu, layouts, results)
    if 0 not in shape:
        _sum_rows(builder, *_fewer_axes(builder.operands["a"], builder.operands["out"]))
    return builder.finish("portable", "cumsum is the same on every GPU")
