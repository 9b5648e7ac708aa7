"""Mamba-3's prologue: adds a head's biases to its group's B and C in shared memory, and turns them into k and q.

A thread of a warpgroup takes one run of tokens in four pairs of a tile's columns.
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Count, Pointer, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import bits_of, pack
from ssdnumba.dsl.ptx.barriers import fence_for_async_readers
from ssdnumba.dsl.ptx.memory import (
    global_float_if,
    global_float_quad_if,
    prefetch,
    set_shared_float,
    set_shared_float_if,
    set_shared_quad,
    shared_float_quad,
    shared_quad,
)
from ssdnumba.dsl.ptx.registers import Floats, counter, floats, part_of, words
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

BARRIER = 3  # the consumers have those before it
AHEAD = 3  # chunks, for which L2 is asked for the phases
STARTS = 8  # where those of the chunk lie among a thread's phases of a tile, after two words for each angle
PHASE_WORDS, TWO_TILES_WORDS = Count(STARTS + 4), Count(2 * (STARTS + 4))
BIASES, RUN_WORDS = Count(16), Count(8 * RUN.count)  # of B, then of C


class Columns(NamedTuple):
    """Those of one head that a block takes."""

    phases: Phases
    biases: int  # in shared memory
    first_tile: int
    tiles: int  # a constant

    @device
    def turns(self, tile: int) -> bool:
        return self.first_tile + tile < self.phases.tiles


@device
def rotate_stages(kernel: RotatingChunkScan, args: RotatingChunkScanArguments, work_tiles: int) -> None:
    """For the chunk scan. The fence waits for every load, so none can be in flight from one chunk to the next."""
    pipelines, raw, thread = pipelines_of(kernel), floats(TWO_TILES_WORDS), cuda.threadIdx.x % WARPGROUP
    loads = PipelineState(pipelines.loads, counter())
    for index in range(work_tiles):
        work, bundle = take_work_tile(kernel, index)
        head = bundle.heads.first
        phases = args.rotation.phases.of_head(work.batch, head, shift_of(args.scan.sequences, work.sequence))
        columns = Columns(phases, own_dt_at(kernel, MAX_STAGES), 0, kernel.state_tiles)
        sync_named_barrier(BARRIER, WARPGROUP)  # everyone is done with the last head's biases
        _stage_biases(columns, args.rotation, head, args.scan.heads.dstate)
        sync_named_barrier(BARRIER, WARPGROUP)
        for chunk in range(work.first_chunk, work.end_chunk):
            token, count = work.tokens(chunk, kernel.reverse)
            _fetch_phases(raw, columns, token, count)
            own_dt = global_float_if(thread < count, args.own_dt.at(work.batch, token + thread, head, 0))
            token, count = work.tokens(chunk + AHEAD, kernel.reverse)
            _prefetch_phases(columns, token, count)
            stage = loads.wait()
            inputs = inputs_at(kernel, stage, 0, 0)
            _make_tiles(inputs.B, inputs.C, kernel.makes_output, columns, raw)
            set_shared_float_if(thread < CHUNK, own_dt_at(kernel, stage) + 4 * thread, own_dt)
            fence_for_async_readers()
            pipelines.inputs.commit(loads.position())
            loads.advance()


@device
def rotate_interval(kernel: RotatingGradBC, args: RotatingGradBCArguments, task: Task, warpgroup: int) -> None:
    """For the consumers of `grad_bc`. The first two take a chunk each, and the last brings the biases."""
    job, interval, raw = args.grad_bc.job, task.interval, floats(TWO_TILES_WORDS)
    shift = interval.number - interval.token // SAVE_INTERVAL if job.sequences.packed() else 0
    phases = args.rotation.phases.of_head(interval.batch, task.group, shift)
    biases = grad_bc_buffers.bc_at(kernel, 2, 0).address  # C B^T comes here later
    columns = Columns(phases, biases, task.part * kernel.dstate_tiles, kernel.dstate_tiles)
    _fetch_phases(raw, columns, interval.token + warpgroup * CHUNK, interval.live - warpgroup * CHUNK)
    if warpgroup == 2:
        _stage_biases(columns, args.rotation, task.group, job.heads.dstate)
    sync_named_barrier(BARRIER, GRAD_BC_CONSUMERS * WARPGROUP)
    if warpgroup < 2:
        B, C = grad_bc_buffers.bc_at(kernel, B_SIDE, warpgroup), grad_bc_buffers.bc_at(kernel, C_SIDE, warpgroup)
        grad_bc_buffers.pipelines_of(kernel).bc.wait(0)
        _make_tiles(B, C, True, columns, raw)
        fence_for_async_readers()
    sync_named_barrier(BARRIER, GRAD_BC_CONSUMERS * WARPGROUP)


@device
def _first_token() -> int:
    return cuda.threadIdx.x % WARPGROUP // 8 * RUN.count


@device
def _addresses(columns: Columns, token: int) -> tuple[Pointer, Pointer]:
    """Of this thread's phases in the first tile of the chunk: those added, and those at the start."""
    angle = columns.first_tile * TILE_ANGLES + 4 * (cuda.threadIdx.x & 7)
    return columns.phases.added_at(token + _first_token(), angle), columns.phases.start_at(token, angle)


@device
def _fetch_phases(raw: Floats, columns: Columns, token: int, count: int) -> None:
    added, starts = _addresses(columns, token)
    for tile in unrolled(columns.tiles):
        wanted = (_first_token() < count) & columns.turns(tile)
        for half in range(2):
            set_quad(raw, 3 * tile + half, global_float_quad_if(wanted, added + tile * 8 * TILE_ANGLES + 16 * half))
        set_quad(raw, 3 * tile + 2, global_float_quad_if(wanted, starts + tile * 4 * TILE_ANGLES))


@device
def _prefetch_phases(columns: Columns, token: int, count: int) -> None:
    added, starts = _addresses(columns, token)
    tile = cuda.threadIdx.x & 1  # a line serves four threads
    if (_first_token() < count) & columns.turns(tile):
        prefetch(added + tile * 8 * TILE_ANGLES)
        prefetch(starts + tile * 4 * TILE_ANGLES)


@device
def _stage_biases(columns: Columns, rotation: Rotation, head: int, dstate: int) -> None:
    """By a warpgroup. Each tile has B's and then C's."""
    thread = cuda.threadIdx.x % WARPGROUP
    bias = rotation.C_bias if thread >= TILE else rotation.B_bias
    for tile in unrolled(columns.tiles):
        column = (columns.first_tile + tile) * TILE + thread % TILE
        set_shared_float(
            columns.biases + 4 * (tile * WARPGROUP + thread), load_or_zero(bias, head, column, column < dstate)
        )


@device
def _make_tiles(B: Tile, C: Tile, has_C: bool, columns: Columns, raw: Floats) -> None:
    """From the last, which seldom turns, so that the phases arrive meanwhile."""
    for step in unrolled(columns.tiles):
        tile = columns.tiles - 1 - step
        if columns.turns(tile):
            _make_tile(B, C, has_C, columns.biases, tile, part_of(raw, PHASE_WORDS, tile), turns=True)
        else:
            _make_tile(B, C, has_C, columns.biases, tile, part_of(raw, PHASE_WORDS, tile), turns=False)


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
