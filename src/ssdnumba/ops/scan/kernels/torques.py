"""The gradient of turning each pair of a state's columns, at the boundaries inside sequences.

It is the sum over all pairs of tokens that straddle the boundary, with nothing in it that cancels.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Count, device, unrolled
from ssdnumba.dsl.ptx.memory import FloatPair, set_global_float_pair
from ssdnumba.dsl.ptx.registers import Floats, floats
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.rotations import torque
from ssdnumba.dsl.tiles.sequences import boundary_in_row
from ssdnumba.dsl.tiles.sizes import TILE, WARP, ceil_div
from ssdnumba.dsl.tiles.tensor import Matrix
from ssdnumba.dsl.tiles.vectors import block_value, fetch_block
from ssdnumba.dsl.tiles.warp_sums import sum_lanes
from ssdnumba.ops.scan.kernels.config import StateTorques, StateTorquesArguments
from ssdnumba.ops.scan.kernels.heads import head_tile_at
from ssdnumba.ops.scan.kernels.intervals import ends_inside, interval_at, leaving_unit, saved_state, sequence_of

ROWS = 8  # that a lane asks for at once, in four columns. Half a warp covers a tile's columns
BLOCK = Count(4 * ROWS)


def state_torques(kernel: StateTorques, args: StateTorquesArguments) -> None:
    join_earlier_kernels(kernel)
    job, heads = args.job, args.job.heads
    blocks = ceil_div(args.nheads * args.tiles, kernel.warps)
    interval = interval_at(job.intervals, job.sequences, cuda.blockIdx.x // blocks)
    warp = cuda.blockIdx.x % blocks * kernel.warps + cuda.threadIdx.x // WARP
    head, tile = warp // args.tiles, warp % args.tiles
    if head >= args.nheads or not ends_inside(job, interval):
        return
    column = tile * TILE + 4 * (cuda.laneid & 15)
    first, second = 0.0, 0.0
    for index in range(head * heads.head_tiles_per_head, (head + 1) * heads.head_tiles_per_head):
        S = saved_state(job.sides[0].states, heads, interval.slots[1], head_tile_at(heads, index))
        E = saved_state(job.sides[1].states, heads, interval.slots[1], head_tile_at(heads, index))
        unit = leaving_unit(job.intervals, interval, index, tile)
        found = _sum_head_tile(kernel, S, E, column)
        first, second = cuda.fma(found[0], unit, first), cuda.fma(found[1], unit, second)
    totals = sum_lanes(first, 4, 4), sum_lanes(second, 4, 4)
    boundary = boundary_in_row(job.sequences, sequence_of(job, interval), interval.token, job.intervals.length) + 1
    if cuda.laneid < 16:
        set_global_float_pair(args.torques.at(interval.batch, boundary, head, column // 2), totals)


@device
def _sum_head_tile(kernel: StateTorques, S: Matrix, E: Matrix, column: int) -> FloatPair:
    values, gradients = floats(BLOCK), floats(BLOCK)
    first, second = 0.0, 0.0
    for row in range(cuda.laneid // 16 * ROWS, min(TILE, S.rows), 2 * ROWS):
        fetch_block(values, kernel.vector, S, row, column)
        fetch_block(gradients, kernel.vector, E, row, column)
        for i in unrolled(ROWS):
            first += torque(_pair(values, kernel, i, 0, S.dtype), _pair(gradients, kernel, i, 0, S.dtype))
            second += torque(_pair(values, kernel, i, 2, S.dtype), _pair(gradients, kernel, i, 2, S.dtype))
    return first, second


@device
def _pair(raw: Floats, kernel: StateTorques, row: int, column: int, dtype: int) -> FloatPair:
    return block_value(raw, kernel.vector, row, column, dtype), block_value(raw, kernel.vector, row, column + 1, dtype)
