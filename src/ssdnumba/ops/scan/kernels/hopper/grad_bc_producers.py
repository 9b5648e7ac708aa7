"""The first warpgroup of the kernel for the gradients of B and C: a loader, a storer, and two warps for the decays."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import TensorMap, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import exp2, opaque
from ssdnumba.dsl.ptx.barriers import arrive_expecting
from ssdnumba.dsl.ptx.memory import (
    FloatQuad,
    set_global_float,
    set_global_float_quad,
    set_shared_float_pair,
    shared_float_quad,
)
from ssdnumba.dsl.ptx.registers import floats, words
from ssdnumba.dsl.ptx.threads import elected
from ssdnumba.dsl.ptx.tma import Coordinates, load_box, load_box_once
from ssdnumba.dsl.tiles.boxes import corner, rows_from, rows_of
from ssdnumba.dsl.tiles.sizes import CHUNK, HALF, TILE, TILE_BYTES
from ssdnumba.ops.scan.kernels.arguments import B_SIDE, C_SIDE, GradBCJob
from ssdnumba.ops.scan.kernels.decay import (
    LANE_TOKENS,
    RAW_WORDS,
    fetch_dt,
    fill_log_decays,
    head_params,
    lane_token,
    store_vector,
    sum_logs,
)
from ssdnumba.ops.scan.kernels.heads import HeadTile, head_tile_at
from ssdnumba.ops.scan.kernels.hopper.grad_bc_buffers import (
    IntervalSums,
    bc_at,
    inputs_at,
    pipelines_of,
    vectors_at,
)
from ssdnumba.ops.scan.kernels.hopper.grad_bc_config import GradBC, GradBCArguments, SideMaps
from ssdnumba.ops.scan.kernels.hopper.grad_bc_panels import CORNERS, CROSSING, EDGES
from ssdnumba.ops.scan.kernels.intervals import Task, leaving_unit, state_dots_of, term_of, term_sums_at


@device
def load_interval(kernel: GradBC, args: GradBCArguments, task: Task) -> None:
    job, pipeline = args.job, pipelines_of(kernel).inputs
    if elected():
        arrive_expecting(pipelines_of(kernel).bc.full_barrier(0), 4 * kernel.dstate_tiles * TILE_BYTES)
        load_bc(kernel, job, task, C_SIDE, args.C_maps.bc)
        load_bc(kernel, job, task, B_SIDE, args.B_maps.bc)
    for position in range(task.head_tiles):
        head_tile = head_tile_at(job.heads, task.first_head_tile + position)
        pipeline.acquire(position)
        if elected():
            arrive_expecting(pipeline.full_barrier(position), kernel.stage_bytes)
            load_side(kernel, job, task, head_tile, position, B_SIDE, args.B_maps)
            load_side(kernel, job, task, head_tile, position, C_SIDE, args.C_maps)


@device
def _corner(kernel: GradBC, job: GradBCJob, task: Task, chunk: int, head: int, channel: int) -> Coordinates:
    interval = task.interval
    token, count = interval.token + chunk * CHUNK, max(0, min(CHUNK, interval.live - chunk * CHUNK))
    return corner(kernel.order, rows_of(job.sequences.packed(), interval.batch, token, count), head, channel)


@device
def load_bc(kernel: GradBC, job: GradBCJob, task: Task, side: int, bc: TensorMap) -> None:
    for chunk in range(2):
        for part in range(kernel.dstate_tiles):
            at = _corner(kernel, job, task, chunk, task.group, task.part * kernel.width + part * TILE)
            load_box(bc_at(kernel, side, chunk).tile(part).address, bc, at, pipelines_of(kernel).bc.full_barrier(0))


@device
def load_side(
    kernel: GradBC, job: GradBCJob, task: Task, head_tile: HeadTile, position: int, side: int, maps: SideMaps
) -> None:
    """L2 is better spent on dt, which is read for each head, and on the sums for `grad_dt`."""
    pipeline = pipelines_of(kernel).inputs
    inputs, full = inputs_at(kernel, pipeline.stage(position), side), pipeline.full_barrier(position)
    channels = rows_from(task.interval.slots[side], head_tile.channel)  # `NO_SLOT` is out of bounds: zeros
    for chunk in range(2):
        at = _corner(kernel, job, task, chunk, head_tile.head, head_tile.channel)
        if job.heads.headdim % TILE == 0:
            load_box_once(inputs.values.tile(chunk).address, maps.values, at, full)
        else:  # the next head tile reads the rest of these lines
            load_box(inputs.values.tile(chunk).address, maps.values, at, full)
    for part in range(kernel.dstate_tiles):
        at = corner(kernel.order, channels, head_tile.head, task.part * kernel.width + part * TILE)
        load_box_once(inputs.state.tile(part).address, maps.states, at, full)


@device
def sum_interval_decays(kernel: GradBC, job: GradBCJob, task: Task, rank: int) -> None:
    """Two such warps take turns, with half a warp for each chunk."""
    raw, dt, sums, to_end = words(RAW_WORDS), floats(LANE_TOKENS), floats(LANE_TOKENS), floats(LANE_TOKENS)
    pipeline, interval, chunk = pipelines_of(kernel).inputs, task.interval, cuda.laneid >> 4
    count = interval.live - chunk * CHUNK
    for position in range(rank, task.head_tiles, 2):
        head, unit = head_tile_at(job.heads, task.first_head_tile + position).head, 1.0
        fetch_dt(raw, job.dt_params, interval.batch, head, interval.token + chunk * CHUNK, count)
        if kernel.is_float16:
            unit = leaving_unit(job.intervals, interval, task.first_head_tile + position, 0)
        fill_log_decays(dt, sums, raw, job.dt_params, head_params(job.dt_params, interval.batch, head), count)
        other_chunk = cuda.shfl_xor_sync(ALL_LANES, sum_logs(sums, to_end, kernel.is_float16), 16)
        (decays, _), first = vectors_at(kernel, pipeline.acquire(position)), 4 * CHUNK * chunk
        store_vector(decays.log_decay + first, sums)
        store_vector(decays.dt + first, dt)
        for i in range(len(dt)):
            sums[i], to_end[i] = exp2(sums[i]), exp2(to_end[i])
        store_vector(decays.from_start + first, sums)
        store_vector(decays.to_end + first, to_end)
        if lane_token() == 0:
            across = exp2(other_chunk)
            set_shared_float_pair(decays.beyond + 8 * chunk, (across, unit) if chunk else (1.0, across * unit))
        pipeline.commit(position)


@device
def store_sums(kernel: GradBC, job: GradBCJob, task: Task) -> None:
    pipeline = pipelines_of(kernel).inputs
    for position in range(task.head_tiles + kernel.stages):
        _, sums = vectors_at(kernel, pipeline.acquire(position))
        if position >= kernel.stages:
            _store_sums(kernel, job, task, sums, task.first_head_tile + position - kernel.stages)
        pipeline.commit(position)


@device
def _store_sums(kernel: GradBC, job: GradBCJob, task: Task, sums: IntervalSums, head_tile: int) -> None:
    """Adds up the consumers' shares. Eight lanes take each quarter of the interval."""
    lane = opaque(cuda.laneid)  # hoisted addresses would spill
    chunk, place = lane >> 4, 16 * (lane & 7)
    if lane * LANE_TOKENS.count < task.interval.live:
        rows = _plus(shared_float_quad(sums.r + 16 * lane), sums.rows_of(EDGES + chunk) + 16 * (lane & 15))
        columns = 0.0, 0.0, 0.0, 0.0
        if lane & 8:  # in the second half of a chunk
            rows = _plus(rows, sums.rows_of(CORNERS) + 4 * HALF * (1 - chunk) + place)
            for warp in unrolled(2):
                columns = _plus(columns, sums.columns_of(CORNERS, 2 * (1 - chunk) + warp) + place)
        else:
            for warp in unrolled(4):
                columns = _plus(columns, sums.columns_of(EDGES + chunk, warp) + place)
        if chunk:
            for half in unrolled(2):
                rows = _plus(rows, sums.rows_of(CROSSING + half) + 16 * (lane & 15))
        else:
            for warp in unrolled(4):
                columns = _plus(columns, sums.columns_of(CROSSING + (lane >> 3), warp) + place)
        target = term_sums_at(job, task.interval, term_of(job, task, head_tile))
        set_global_float_quad(target.row + 16 * lane, rows)
        set_global_float_quad(target.column + 16 * lane, columns)
        set_global_float_quad(target.g_dot_x + 16 * lane, shared_float_quad(sums.g_dot_x + 16 * lane))
        set_global_float_quad(target.v + 16 * lane, shared_float_quad(sums.v + 16 * lane))
    if lane < 8:
        a, b, c, d = shared_float_quad(sums.state_dots + 16 * lane)
        unit = leaving_unit(job.intervals, task.interval, head_tile, 0) if kernel.is_float16 else 1.0
        set_global_float(state_dots_of(job, task, head_tile) + 4 * lane, ((a + b) + (c + d)) * unit)


@device
def _plus(total: FloatQuad, address: int) -> FloatQuad:
    a, b, c, d = shared_float_quad(address)
    return total[0] + a, total[1] + b, total[2] + c, total[3] + d
