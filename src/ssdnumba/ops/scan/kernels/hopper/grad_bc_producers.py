"""The first warpgroup of the kernel for the gradients of B and C: a loader, and three warps for the decays."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import TensorMap, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import exp2
from ssdnumba.dsl.ptx.barriers import arrive_expecting
from ssdnumba.dsl.ptx.memory import set_global_float_quad, shared_float_quad
from ssdnumba.dsl.ptx.registers import floats, words
from ssdnumba.dsl.ptx.threads import elected
from ssdnumba.dsl.ptx.tma import Coordinates, load_box
from ssdnumba.dsl.tiles.boxes import corner, rows_from, rows_of
from ssdnumba.dsl.tiles.quads import quad_of
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, TILE_BYTES
from ssdnumba.dsl.tiles.swizzled import Tile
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
from ssdnumba.ops.scan.kernels.heads import head_tile_at
from ssdnumba.ops.scan.kernels.hopper.config import GRAD_BC_STAGES, GradBC, SideMaps
from ssdnumba.ops.scan.kernels.hopper.grad_bc_buffers import (
    grad_bc_pipeline,
    inputs_at,
    other_bc,
    own_bc,
    state_dots_at,
)
from ssdnumba.ops.scan.kernels.intervals import Task, leaving_unit, pair_of_sums, state_dots_of, token_sums_at


@device
def _corner(kernel: GradBC, job: GradBCJob, task: Task, chunk: int, head: int, channel: int) -> Coordinates:
    interval = task.interval
    token, count = interval.token + chunk * CHUNK, max(0, min(CHUNK, interval.live - chunk * CHUNK))
    return corner(kernel.order, rows_of(job.sequences.packed(), interval.batch, token, count), head, channel)


@device
def _load_bc(kernel: GradBC, job: GradBCJob, task: Task, target: Tile, bc: TensorMap, barrier: int) -> None:
    for chunk in range(2):
        for part in range(kernel.dstate_tiles):
            at = _corner(kernel, job, task, chunk, task.group, task.part * kernel.width + part * TILE)
            load_box(target.tile(chunk * kernel.dstate_tiles + part).address, bc, at, barrier)


@device
def load_interval(kernel: GradBC, job: GradBCJob, task: Task, own: SideMaps, other: SideMaps) -> None:
    pipeline, bc_bytes = grad_bc_pipeline(kernel), 2 * kernel.dstate_tiles * TILE_BYTES
    entering, leaving = task.interval.slots
    state_slot = entering if task.side == C_SIDE else leaving  # `NO_SLOT` is out of bounds: zeros
    for position in range(task.head_tiles + 2):
        head_tile = head_tile_at(job.heads, task.first_head_tile + max(0, position - 1))
        stage, full = pipeline.acquire(position), pipeline.full_barrier(position)
        if not elected():
            continue
        if position == 0 or position > task.head_tiles:
            arrive_expecting(full, 2 * bc_bytes if position == 0 else bc_bytes)
            _load_bc(kernel, job, task, other_bc(kernel, stage, 0), other.bc, full)
            if position == 0:
                _load_bc(kernel, job, task, own_bc(kernel, 0), own.bc, full)
            continue
        inputs, channels = inputs_at(kernel, stage), rows_from(state_slot, head_tile.channel)
        arrive_expecting(full, (4 + kernel.dstate_tiles) * TILE_BYTES)
        for chunk in range(2):
            at = _corner(kernel, job, task, chunk, head_tile.head, head_tile.channel)
            load_box(inputs.own.tile(chunk).address, own.values, at, full)
            load_box(inputs.other.tile(chunk).address, other.values, at, full)
        for part in range(kernel.dstate_tiles):
            at = corner(kernel.order, channels, head_tile.head, task.part * kernel.width + part * TILE)
            load_box(inputs.state.tile(part).address, own.states, at, full)


@device
def sum_interval_decays(kernel: GradBC, job: GradBCJob, task: Task, rank: int) -> None:
    """Each warp serves one stage, with half a warp for each chunk. It also stores the sums that were left there."""
    raw, dt, sums, vector = words(RAW_WORDS), floats(LANE_TOKENS), floats(LANE_TOKENS), floats(LANE_TOKENS)
    to_end = floats(LANE_TOKENS)
    pipeline, interval = grad_bc_pipeline(kernel), task.interval
    chunk, backwards = cuda.laneid >> 4, task.side == B_SIDE
    count = interval.live - chunk * CHUNK
    is_far = chunk != task.side  # from the state, with the other chunk between
    for position in range(rank, task.head_tiles + 1 + GRAD_BC_STAGES, GRAD_BC_STAGES):
        if position == 0 or position > task.head_tiles:
            pipeline.acquire(position)
            _store_sums(kernel, job, task, position - GRAD_BC_STAGES)
            pipeline.commit(position)
            continue
        head = head_tile_at(job.heads, task.first_head_tile + position - 1).head
        fetch_dt(raw, job.dt_params, interval.batch, head, interval.token + chunk * CHUNK, count)
        unit = 1.0
        if kernel.is_float16 and backwards:
            unit = leaving_unit(job.intervals, interval, task.first_head_tile + position - 1, task.part)
        fill_log_decays(dt, sums, raw, job.dt_params, head_params(job.dt_params, interval.batch, head), count)
        total = sum_logs(sums, to_end, kernel.is_float16)
        other_total = cuda.shfl_xor_sync(ALL_LANES, total, 16)
        decays = inputs_at(kernel, pipeline.acquire(position)).decays_of(chunk)
        store_vector(decays.row_weight if backwards else decays.column_weight, dt)
        for i in range(len(vector)):
            vector[i] = 1.0
        store_vector(decays.column_weight if backwards else decays.row_weight, vector)
        for i in range(len(vector)):
            vector[i] = -sums[i] if backwards else sums[i]
        store_vector(decays.log_decay, vector)
        for i in range(len(vector)):
            vector[i] = exp2((to_end[i] if backwards else sums[i]) + (other_total if is_far else 0.0)) * unit
        store_vector(decays.state_decay, vector)
        for i in range(len(vector)):
            vector[i] = exp2(sums[i] if chunk else to_end[i]) * (1.0 if chunk or backwards else dt[i])
        store_vector(decays.crossing, vector)
        _store_sums(kernel, job, task, position - GRAD_BC_STAGES)
        pipeline.commit(position)


@device
def _store_sums(kernel: GradBC, job: GradBCJob, task: Task, position: int) -> None:
    token = cuda.laneid * LANE_TOKENS.count
    if position < 1 or token >= task.interval.live:
        return
    stage, head_tile = grad_bc_pipeline(kernel).stage(position), task.first_head_tile + position - 1
    if cuda.laneid == 0:
        set_global_float_quad(state_dots_of(job, task, head_tile), shared_float_quad(state_dots_at(kernel, stage)))
    left = inputs_at(kernel, stage).sums_of(cuda.laneid >> 4)
    through_state, pairs = (
        shared_float_quad(left.through_state + 4 * lane_token()),
        shared_float_quad(left.pairs + 4 * lane_token()),
    )
    own, first, second = shared_float_quad(left.own + 4 * lane_token()), floats(LANE_TOKENS), floats(LANE_TOKENS)
    for i in unrolled(len(first)):
        first[i], second[i] = pair_of_sums(task.side, through_state[i], pairs[i], own[i])
    address = token_sums_at(job, task, head_tile) + 4 * token
    set_global_float_quad(address, quad_of(first, 0))
    set_global_float_quad(address + job.sums.tokens.strides[1], quad_of(second, 0))
