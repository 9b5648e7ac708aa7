"""Mamba-3's gradients of B and C on Hopper. Each head's k and q, and their gradients, stay on the chip.

A block takes one interval and one tile of dstate, while a group's head tiles stream past. For each it makes k and q,
finds dq and dk as `grad_bc` finds dC and dB, turns them back, and adds them up. So nothing is shared between heads but
those sums, and the four warpgroups are alike: one for each side and chunk, in `grad_qk_sides.py`.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.arithmetic import opaque
from ssdnumba.dsl.ptx.barriers import arrive_expecting, fence_for_async_readers
from ssdnumba.dsl.ptx.memory import set_global_float, set_shared_word, shared_float, shared_memory, shared_quad
from ssdnumba.dsl.ptx.registers import floats
from ssdnumba.dsl.ptx.threads import elected, join_earlier_kernels, uniform
from ssdnumba.dsl.ptx.tma import declare_tensor_maps, load_bytes
from ssdnumba.dsl.tiles.elements import unpack
from ssdnumba.dsl.tiles.fragments import clear, store_matrix
from ssdnumba.dsl.tiles.phases import RUN, VECTORS_BYTES, starts_offset
from ssdnumba.dsl.tiles.quads import QUAD, quad_of
from ssdnumba.dsl.tiles.rotations import store_torques
from ssdnumba.dsl.tiles.sequences import chunk_in_row
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, TILE_BYTES, TILE_VALUES, WARP, WARPGROUP
from ssdnumba.dsl.tiles.warp_sums import sum_lanes
from ssdnumba.ops.scan.kernels.arguments import B_SIDE, C_SIDE, Heads
from ssdnumba.ops.scan.kernels.heads import HeadTile, head_tile_at
from ssdnumba.ops.scan.kernels.hopper.grad_bc_buffers import bc_at, inputs_at, pipelines_of
from ssdnumba.ops.scan.kernels.hopper.grad_bc_config import GradQK, GradQKArguments
from ssdnumba.ops.scan.kernels.hopper.grad_bc_producers import load_bc, load_side
from ssdnumba.ops.scan.kernels.hopper.grad_qk_sides import (
    Role,
    add_head_tile,
    column_sums_at,
    qk_at,
    records_at,
    torque_at,
)
from ssdnumba.ops.scan.kernels.hopper.rotation import BC, VALUES, make_rows, read_biases, stage_bias
from ssdnumba.ops.scan.kernels.intervals import Task, gradient_of, leaving_unit, sequence_of, state_dots_of, task_at


def grad_qk(kernel: GradQK, args: GradQKArguments) -> None:
    declare_tensor_maps()
    join_earlier_kernels(kernel)
    job = args.grad_bc.job
    total = floats(TILE_VALUES)
    warpgroup = uniform(cuda.threadIdx.x // WARPGROUP)
    tasks = cuda.gridDim.x // job.sums.parts  # the tiles that turn take longest, so they go first
    task = task_at(job, cuda.blockIdx.x % tasks * job.sums.parts + cuda.blockIdx.x // tasks)
    if task.interval.tokens == 0:
        return
    role = Role(warpgroup & 1, warpgroup >> 1)
    turns = task.part < args.rotation.phases.tiles
    head_tile = head_tile_at(job.heads, task.first_head_tile)
    _set_up(kernel, args, task, warpgroup, head_tile)
    clear(total)
    for position in range(task.head_tiles):
        index = task.first_head_tile + position
        stage = pipelines_of(kernel).inputs.wait(position)
        following = _next(job.heads, head_tile) if position + 1 < task.head_tiles else head_tile
        _make_qk(kernel, stage, role.chunk, turns)
        cuda.syncthreads()
        # The first and the last warpgroup have half as many pairs of tokens, so they do what else there is.
        if warpgroup == 3:
            _load(kernel, args, task, position + 1, following)
        if warpgroup == 0:
            _stage_biases(kernel, args, task, following)
            _dot_states(kernel, args, task, stage, index)
        add_head_tile(total, kernel, args, task, role, stage, index, head_tile, turns)
        cuda.syncthreads()
        if warpgroup == 0:
            _store_bias_shares(kernel, args, task, head_tile)
        elif turns and warpgroup < 3:
            _store_torques(kernel, args, task, index, warpgroup - 1)
        head_tile = following
    store_matrix(gradient_of(job, task, job.sides[role.side], role.chunk * CHUNK).from_column(task.part * TILE), total)


@device
def _next(heads: Heads, head_tile: HeadTile) -> HeadTile:
    """Within the group."""
    is_last = head_tile.channel + TILE >= heads.headdim
    return HeadTile(head_tile.head + int(is_last), 0 if is_last else head_tile.channel + TILE, head_tile.group)


@device
def _set_up(kernel: GradQK, args: GradQKArguments, task: Task, warpgroup: int, first: HeadTile) -> None:
    pipelines = pipelines_of(kernel)
    if cuda.threadIdx.x == 0:
        pipelines.bc.set_up(tma_threads=1, producer_warps=0, consumer_warps=1)
        pipelines.inputs.set_up(tma_threads=1, producer_warps=0, consumer_warps=1)  # the block meets instead
    for offset in range(4 * cuda.threadIdx.x, kernel.stages * 2 * kernel.record_bytes, 4 * kernel.threads):
        set_shared_word(records_at(kernel, 0, 0) + offset, 0)  # a chunk with no tokens has no record
    if warpgroup == 0:
        _stage_biases(kernel, args, task, first)
    fence_for_async_readers()
    cuda.syncthreads()
    if task.head_tiles:
        if cuda.threadIdx.x == 0:
            arrive_expecting(pipelines.bc.full_barrier(0), 4 * TILE_BYTES)
            load_bc(kernel, args.grad_bc.job, task, C_SIDE, args.grad_bc.C_maps.bc)
            load_bc(kernel, args.grad_bc.job, task, B_SIDE, args.grad_bc.B_maps.bc)
        if warpgroup == 3:
            _load(kernel, args, task, 0, first)
        pipelines.bc.wait(0)


@device
def _load(kernel: GradQK, args: GradQKArguments, task: Task, position: int, head_tile: HeadTile) -> None:
    """By one thread of the warpgroup."""
    job, interval, phases, pipeline = args.grad_bc.job, task.interval, args.rotation.phases, pipelines_of(kernel).inputs
    if position < task.head_tiles and uniform(cuda.threadIdx.x) % WARPGROUP == 0 and elected():
        full = pipeline.full_barrier(position)
        chunks = 1 + int(interval.live > CHUNK)
        size = kernel.record_bytes if task.part < phases.tiles else VECTORS_BYTES
        arrive_expecting(full, kernel.stage_bytes + chunks * size)
        for chunk in range(chunks):
            record = phases.record_at(interval.batch, head_tile.head, _chunk_of(args, task, chunk))
            target = records_at(kernel, pipeline.stage(position), chunk)
            load_bytes(target, record, VECTORS_BYTES, full)
            if size > VECTORS_BYTES:
                ours = record + starts_offset(task.part, kernel.element.size)
                load_bytes(target + VECTORS_BYTES, ours, size - VECTORS_BYTES, full)
        load_side(kernel, job, task, head_tile, position, B_SIDE, args.grad_bc.B_maps)
        load_side(kernel, job, task, head_tile, position, C_SIDE, args.grad_bc.C_maps)


@device
def _chunk_of(args: GradQKArguments, task: Task, chunk: int) -> int:
    job = args.grad_bc.job
    return chunk_in_row(job.sequences, sequence_of(job, task.interval), task.interval.token) + chunk


@device
def _stage_biases(kernel: GradQK, args: GradQKArguments, task: Task, head_tile: HeadTile) -> None:
    stage_bias(
        shared_memory() + kernel.biases_offset, args.rotation, head_tile.head, task.part, args.grad_bc.job.heads.dstate
    )


@device
def _make_qk(kernel: GradQK, stage: int, chunk: int, turns: bool) -> None:
    """Both warpgroups of a chunk share its tokens."""
    source = BC(bc_at(kernel, B_SIDE, chunk), bc_at(kernel, C_SIDE, chunk))
    target = BC(qk_at(kernel, B_SIDE, chunk), qk_at(kernel, C_SIDE, chunk))
    biases = floats(VALUES)
    record = records_at(kernel, stage, chunk)
    token = 2 * (opaque(cuda.threadIdx.x) >> 3) % CHUNK
    read_biases(biases, shared_memory() + kernel.biases_offset)
    if turns:
        make_rows(source, target, True, biases, record, 0, token, turns=True)
    else:
        make_rows(source, target, True, biases, record, 0, token, turns=False)
    fence_for_async_readers()


@device
def _dot_states(kernel: GradQK, args: GradQKArguments, task: Task, stage: int, index: int) -> None:
    """The eight shares of <S, E>, by a warpgroup."""
    job = args.grad_bc.job
    thread = opaque(cuda.threadIdx.x) % WARPGROUP
    share = 0.0
    S, E = inputs_at(kernel, stage, C_SIDE).state, inputs_at(kernel, stage, B_SIDE).state
    for k in unrolled(4):
        offset = 16 * (k * WARPGROUP + thread)
        left, right = shared_quad(S.address + offset), shared_quad(E.address + offset)
        for i in unrolled(4):
            a, b = unpack(kernel.element, left[i]), unpack(kernel.element, right[i])
            share = cuda.fma(a[0], b[0], cuda.fma(a[1], b[1], share))
    unit = leaving_unit(job.intervals, task.interval, index, 0) if kernel.is_float16 else 1.0
    share = sum_lanes(share, 0, 3) * unit
    if thread % 16 == 0:
        set_global_float(state_dots_of(job, task, index) + thread // 4, share)


@device
def _store_bias_shares(kernel: GradQK, args: GradQKArguments, task: Task, head_tile: HeadTile) -> None:
    """A thread of the first warpgroup adds up one column of one side."""
    heads = args.grad_bc.job.heads
    thread = opaque(cuda.threadIdx.x)
    total = 0.0
    side, column = thread // TILE, thread % TILE
    for warp in unrolled(8):
        total += shared_float(column_sums_at(kernel, Role(side, warp >> 2), warp & 3) + 4 * column)
    shares = args.bias_shares[1] if side else args.bias_shares[0]
    row = task.interval.number * heads.head_tiles_per_head
    if shares.present() and task.part * TILE + column < heads.dstate:
        set_global_float(
            shares.at(row + head_tile.channel // TILE, head_tile.head, task.part * TILE + column, 0), total
        )


@device
def _store_torques(kernel: GradQK, args: GradQKArguments, task: Task, index: int, chunk: int) -> None:
    """The sum of both sides, by a warpgroup."""
    first = chunk * CHUNK + (opaque(cuda.threadIdx.x) // WARP & 3) * CHUNK // 4
    torques = floats(QUAD)
    tile = args.torques.at(task.interval.batch, index, _chunk_of(args, task, chunk), task.part)
    for run in unrolled(CHUNK // 4 // RUN.count):
        token = first + run * RUN.count
        for i in unrolled(RUN.count):
            of_C = torque_at(kernel, C_SIDE, token + i, cuda.laneid)
            of_B = torque_at(kernel, B_SIDE, token + i, cuda.laneid)
            torques[i] = shared_float(of_C) + shared_float(of_B)
        if token < task.interval.live:
            store_torques(args.torques, tile, token % CHUNK, quad_of(torques, 0))
