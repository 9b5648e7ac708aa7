"""Inclusive sums along rows. A warp takes one segment of a row; long rows get their segments' totals first."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import F32, Count, Double, Pointer, device, to_double, to_single, widen
from ssdnumba.dsl.ptx.memory import global_double, set_global_double
from ssdnumba.dsl.ptx.registers import doubles
from ssdnumba.dsl.tiles.elements import load_element, store_element
from ssdnumba.dsl.tiles.sizes import WARP
from ssdnumba.dsl.tiles.warp_sums import running_sums
from ssdnumba.ops.cumsum.kernels.config import Cumsum, CumsumArguments

LANE_VALUES, ONE = Count(Cumsum.lane_values), Count(1)


@device
def _sum_of(totals: Pointer, count: int) -> Double:
    mine = doubles(ONE)
    mine[0] = 0.0
    for index in range(cuda.laneid, count, WARP):
        mine[0] += global_double(totals + 8 * index)
    return running_sums(mine, 5)


def cumsum(kernel: Cumsum, args: CumsumArguments) -> None:
    warp = cuda.blockIdx.x * (kernel.threads // WARP) + cuda.threadIdx.x // WARP
    row, segment = warp // args.segments, warp % args.segments
    if row >= args.rows:
        return
    rest, k = row // args.row_sizes[1], row % args.row_sizes[1]
    i, j = rest // args.row_sizes[0], rest % args.row_sizes[0]
    totals, writes = args.totals + 8 * widen(row) * args.segments, args.target.present()
    start = segment * args.segment_length
    stop = start + min(args.segment_length, args.length - start)

    carried, values = _sum_of(totals, segment if writes else 0), doubles(LANE_VALUES)
    for first in range(start, stop, kernel.warp_values):
        mine = first + cuda.laneid * len(values)
        for v in range(len(values)):
            values[v] = to_double(load_element(args.source.at(i, j, k, mine + v), args.source.dtype, mine + v < stop))
        total = running_sums(values, 5)
        for v in range(len(values)):
            wanted = writes & (mine + v < stop)
            store_element(args.target.at(i, j, k, mine + v), F32.code, wanted, to_single(carried + values[v]))
        carried += total
    if not writes and cuda.laneid == 0:
        set_global_double(totals + 8 * segment, carried)
