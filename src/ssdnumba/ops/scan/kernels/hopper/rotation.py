"""Mamba-3's prologue: adds a head's biases to its group's B and C in shared memory, and turns them into k and q.

A thread of a warpgroup takes one run of tokens in four pairs of a tile's columns.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Count, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import bits_of, opaque, pack
from ssdnumba.dsl.ptx.barriers import fence_for_async_readers
from ssdnumba.dsl.ptx.memory import (
    global_float_if,
    global_float_quad_if,
    set_shared_float,
    set_shared_quad,
    shared_float_quad,
    shared_quad,
)
from ssdnumba.dsl.ptx.registers import Floats, counter, floats, part_of, pin, words
from ssdnumba.dsl.ptx.threads import sync_named_barrier
from ssdnumba.dsl.tiles.elements import load_or_zero, unpack
from ssdnumba.dsl.tiles.phases import RUN, TILE_ANGLES, Phases, Rotation
from ssdnumba.dsl.tiles.pipeline import PipelineState
from ssdnumba.dsl.tiles.quads import quad_of, set_quad
from ssdnumba.dsl.tiles.rotations import direction_of, from_fixed_point, turned
from ssdnumba.dsl.tiles.sequences import shift_of
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, WARPGROUP
from ssdnumba.dsl.tiles.swizzled import Tile, swizzled
from ssdnumba.ops.scan.kernels.arguments import B_SIDE, C_SIDE
from ssdnumba.ops.scan.kernels.hopper import grad_bc_buffers
from ssdnumba.ops.scan.kernels.hopper.buffers import inputs_at, own_dt_at, pipelines_of, take_work_tile
from ssdnumba.ops.scan.kernels.hopper.config import (
    GRAD_BC_CONSUMERS,
    MAX_STAGES,
    SAVE_INTERVAL,
    RotatingChunkScan,
    RotatingChunkScanArguments,
    RotatingGradBC,
    RotatingGradBCArguments,
)
from ssdnumba.ops.scan.kernels.intervals import Task
from ssdnumba.ops.scan.kernels.schedule import WorkTile

BARRIER = 3  # the consumers have those before it
STARTS = 8  # where those of the chunk lie among a thread's phases, after two words for each angle
PHASE_WORDS, TWO_TILES_WORDS = Count(STARTS + 4), Count(2 * (STARTS + 4))
BIASES, RUN_WORDS = Count(16), Count(8 * RUN.count)  # of B, then of C


@device
def rotate_stages(kernel: RotatingChunkScan, args: RotatingChunkScanArguments, work_tiles: int) -> None:
    """The chunk scan's. It asks for each tile's phases while it turns the tile before."""
    pipelines, biases, thread = pipelines_of(kernel), own_dt_at(kernel, MAX_STAGES), cuda.threadIdx.x % WARPGROUP
    loads = PipelineState(pipelines.loads, counter())
    asked, arrived = floats(PHASE_WORDS), floats(PHASE_WORDS)
    for index in range(work_tiles):
        work, bundle = take_work_tile(kernel, index)
        head = bundle.heads.first
        phases = args.rotation.phases.of_head(work.batch, head, shift_of(args.scan.sequences, work.sequence))
        token, count = work.tokens(work.first_chunk, kernel.reverse)
        _fetch_phases(asked, phases, token, count, 0)
        own_dt = _fetch_own_dt(kernel, args, work, head, work.first_chunk)
        sync_named_barrier(BARRIER, WARPGROUP)  # everyone is done with the last head's biases
        _stage_biases(biases, args.rotation, head, 0, kernel.dstate, args.scan.heads.dstate)
        sync_named_barrier(BARRIER, WARPGROUP)
        for chunk in range(work.first_chunk, work.end_chunk):
            stage = loads.wait()
            inputs = inputs_at(kernel, stage, 0, 0)
            if thread < CHUNK:
                set_shared_float(own_dt_at(kernel, stage) + 4 * thread, own_dt)
            own_dt = _fetch_own_dt(kernel, args, work, head, chunk + 1)
            for tile in range(opaque(kernel.state_tiles)):
                if tile < phases.tiles:
                    for i in range(len(asked)):
                        arrived[i] = asked[i]
                    pin(arrived)
                    is_last = tile + 1 == phases.tiles
                    token, count = work.tokens(chunk + int(is_last), kernel.reverse)
                    _fetch_phases(asked, phases, token, count, 0 if is_last else tile + 1)
                    _make_tile(inputs.B, inputs.C, kernel.makes_output, biases, tile, arrived, turns=True)
                else:
                    _make_tile(inputs.B, inputs.C, kernel.makes_output, biases, tile, arrived, turns=False)
            fence_for_async_readers()
            pipelines.inputs.commit(loads.position())
            loads.advance()


@device
def rotate_interval(kernel: RotatingGradBC, args: RotatingGradBCArguments, task: Task, warpgroup: int) -> None:
    """For the consumers of `grad_bc`. The first two take a chunk each, and the last brings the biases."""
    job, interval, first_tile = args.grad_bc.job, task.interval, task.part * kernel.dstate_tiles
    shift = interval.number - interval.token // SAVE_INTERVAL if job.sequences.packed() else 0
    phases, raw = args.rotation.phases.of_head(interval.batch, task.group, shift), floats(TWO_TILES_WORDS)
    biases = grad_bc_buffers.bc_at(kernel, 2, 0).address  # C B^T comes here later
    for tile in unrolled(kernel.dstate_tiles):
        count = interval.live - warpgroup * CHUNK if first_tile + tile < phases.tiles else 0
        token = interval.token + warpgroup * CHUNK
        _fetch_phases(part_of(raw, PHASE_WORDS, tile), phases, token, count, first_tile + tile)
    if warpgroup == 2:
        _stage_biases(biases, args.rotation, task.group, first_tile * TILE, kernel.width, job.heads.dstate)
    sync_named_barrier(BARRIER, GRAD_BC_CONSUMERS * WARPGROUP)
    if warpgroup < 2:
        B, C = grad_bc_buffers.bc_at(kernel, B_SIDE, warpgroup), grad_bc_buffers.bc_at(kernel, C_SIDE, warpgroup)
        grad_bc_buffers.pipelines_of(kernel).bc.wait(0)
        for tile in unrolled(kernel.dstate_tiles):
            if first_tile + tile < phases.tiles:
                _make_tile(B, C, True, biases, tile, part_of(raw, PHASE_WORDS, tile), turns=True)
            else:
                _make_tile(B, C, True, biases, tile, part_of(raw, PHASE_WORDS, tile), turns=False)
        fence_for_async_readers()
    sync_named_barrier(BARRIER, GRAD_BC_CONSUMERS * WARPGROUP)


@device
def _first_token() -> int:
    return cuda.threadIdx.x % WARPGROUP // 8 * RUN.count


@device
def _fetch_phases(raw: Floats, phases: Phases, token: int, count: int, tile: int) -> None:
    """Of the chunk of `count` tokens from `token` on."""
    angle, is_live = tile * TILE_ANGLES + 4 * (cuda.threadIdx.x & 7), _first_token() < count
    added = phases.added_at(token + _first_token(), angle)
    set_quad(raw, 0, global_float_quad_if(is_live, added))
    set_quad(raw, 1, global_float_quad_if(is_live, added + 16))
    set_quad(raw, 2, global_float_quad_if(is_live, phases.start_at(token, angle)))


@device
def _fetch_own_dt(
    kernel: RotatingChunkScan, args: RotatingChunkScanArguments, work: WorkTile, head: int, chunk: int
) -> float:
    (token, count), thread = work.tokens(chunk, kernel.reverse), cuda.threadIdx.x % WARPGROUP
    return global_float_if(thread < count, args.own_dt.at(work.batch, token + thread, head, 0))


@device
def _stage_biases(address: int, rotation: Rotation, head: int, first: int, width: int, dstate: int) -> None:
    """`width` columns from `first` on, by a warpgroup. Each tile has B's and then C's."""
    for index in range(cuda.threadIdx.x % WARPGROUP, 2 * width, WARPGROUP):
        column = first + index // (2 * TILE) * TILE + index % TILE
        bias = rotation.C_bias if index & TILE else rotation.B_bias
        set_shared_float(address + 4 * index, load_or_zero(bias, head, column, column < dstate))


@device
def _make_tile(B: Tile, C: Tile, has_C: bool, biases: int, tile: int, phases: Floats, turns: bool) -> None:
    """`has_C` and `turns` must be constants."""
    element, vector, sides = B.order.element, cuda.threadIdx.x & 7, 1 + int(has_C)
    bias, pairs = floats(BIASES), words(RUN_WORDS)
    for side in unrolled(sides):
        for half in range(2):
            address = biases + 4 * ((2 * tile + side) * TILE + 8 * vector + 4 * half)
            set_quad(bias, 2 * side + half, shared_float_quad(address))
    for token in unrolled(RUN.count):
        offset = swizzled(_first_token() + token, vector)
        for side in unrolled(sides):
            set_quad(pairs, 2 * token + side, shared_quad((C if side else B).tile(tile).address + offset))
    for token in unrolled(RUN.count):
        for angle in unrolled(4):
            added = from_fixed_point(bits_of(phases[2 * angle + (token >> 1)]), token & 1)
            direction = direction_of(phases[STARTS + angle] + added)
            for side in unrolled(sides):
                at, column = 4 * (2 * token + side) + angle, 8 * side + 2 * angle
                low, high = unpack(element, pairs[at])
                biased = low + bias[column], high + bias[column + 1]
                low, high = turned(biased, direction) if turns else biased
                pairs[at] = pack(element, low, high)
        offset = swizzled(_first_token() + token, vector)
        for side in unrolled(sides):
            set_shared_quad((C if side else B).tile(tile).address + offset, quad_of(pairs, 2 * token + side))
