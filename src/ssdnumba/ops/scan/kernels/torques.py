"""The gradient of turning each pair of a state's columns, at the boundaries inside sequences.

It is the sum over all pairs of tokens that straddle the boundary, with nothing in it that cancels.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.ptx.memory import set_global_float
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.rotations import torque_on_columns
from ssdnumba.dsl.tiles.sequences import boundary_of, locate_interval
from ssdnumba.dsl.tiles.sizes import TILE, WARP, ceil_div
from ssdnumba.dsl.tiles.tensor import Matrix
from ssdnumba.ops.scan.kernels.config import StateTorques, StateTorquesArguments
from ssdnumba.ops.scan.kernels.heads import head_tile_at
from ssdnumba.ops.scan.kernels.intervals import interval_at, leaving_unit, saved_state


def state_torques(kernel: StateTorques, args: StateTorquesArguments) -> None:
    join_earlier_kernels(kernel)
    job, heads, blocks = args.job, args.job.heads, ceil_div(args.nheads * args.tiles, kernel.warps)
    interval = interval_at(job.intervals, job.sequences, cuda.blockIdx.x // blocks)
    warp = cuda.blockIdx.x % blocks * kernel.warps + cuda.threadIdx.x // WARP
    head, tile, slot = warp // args.tiles, warp % args.tiles, interval.slots[1]
    if head >= args.nheads or not 0 <= slot < job.intervals.first_edge:
        return
    pair, total = tile * WARP + cuda.laneid, 0.0
    for index in range(head * heads.head_tiles_per_head, (head + 1) * heads.head_tiles_per_head):
        S = saved_state(job.sides[0].states, heads, slot, head_tile_at(heads, index))
        E = saved_state(job.sides[1].states, heads, slot, head_tile_at(heads, index))
        one_tile = Matrix(S.address, S.dtype, S.row_stride, S.column_stride, min(TILE, S.rows), S.columns)
        total += torque_on_columns(one_tile, E, pair) * leaving_unit(job.intervals, interval, index, tile)
    sequence, _ = locate_interval(job.sequences, interval.number, job.intervals.length)
    boundary = boundary_of(job.sequences, sequence, interval.token, job.intervals.length) + 1
    set_global_float(args.torques.at(interval.batch, boundary, head, pair), total)
