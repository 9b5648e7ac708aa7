"""Mamba-3's prologue: adds a head's biases to its group's B and C in shared memory, and turns them into k and q.

A thread takes four pairs of a tile's columns, in two tokens at a time.
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Count, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import opaque, pack
from ssdnumba.dsl.ptx.barriers import fence_for_async_readers
from ssdnumba.dsl.ptx.memory import (
    set_shared_float,
    set_shared_quad,
    shared_float_quad,
    shared_memory,
    shared_quad,
    shared_word,
)
from ssdnumba.dsl.ptx.registers import Floats, counter, floats, part_of, words
from ssdnumba.dsl.ptx.threads import sync_named_barrier
from ssdnumba.dsl.tiles.elements import load_or_zero, unpack
from ssdnumba.dsl.tiles.phases import Rotation, added_offset, starts_offset
from ssdnumba.dsl.tiles.pipeline import PipelineState
from ssdnumba.dsl.tiles.quads import QUAD, quad_of, set_quad
from ssdnumba.dsl.tiles.rotations import direction_of, from_fixed_point, turned
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, WARPGROUP
from ssdnumba.dsl.tiles.swizzled import Tile, swizzled
from ssdnumba.ops.scan.kernels.hopper.buffers import inputs_at, pipelines_of, record_at, take_work_tile
from ssdnumba.ops.scan.kernels.hopper.config import (
    BIASES_BYTES,
    PROLOGUE_BARRIER,
    RotatingChunkScan,
    RotatingChunkScanArguments,
)

VALUES = Count(16)  # a thread's biases in one tile, of B and then of C; and its words in two tokens


class BC(NamedTuple):
    """One tile of each."""

    B: Tile
    C: Tile

    @device
    def at(self, side: int, token: int) -> int:
        return (self.C if side else self.B).address + swizzled(token, cuda.threadIdx.x & 7)


@device
def rotate_stages(kernel: RotatingChunkScan, args: RotatingChunkScanArguments, work_tiles: int) -> None:
    """It loads nothing from global memory for a chunk, since the fence would wait for that."""
    pipelines = pipelines_of(kernel)
    biases = floats(kernel.bias_values)
    staged = shared_memory() + kernel.prologue_offset
    loads = PipelineState(pipelines.loads, counter())
    thread = cuda.threadIdx.x % WARPGROUP
    for index in range(work_tiles):
        work, bundle = take_work_tile(kernel, index)
        for tile in unrolled(kernel.state_tiles):
            stage_bias(staged + tile * BIASES_BYTES, args.rotation, bundle.heads.first, tile, args.scan.heads.dstate)
        sync_named_barrier(PROLOGUE_BARRIER, WARPGROUP)
        for tile in unrolled(kernel.state_tiles):
            read_biases(part_of(biases, VALUES, tile), staged + tile * BIASES_BYTES)
        sync_named_barrier(PROLOGUE_BARRIER, WARPGROUP)
        for _ in range(work.first_chunk, work.end_chunk):
            stage = loads.wait()
            inputs = inputs_at(kernel, stage, 0, 0)
            record = record_at(kernel, stage)
            for step in range(opaque(2)):  # unrolled, it would crowd the instruction cache
                token = step * (CHUNK // 2) + 2 * (thread >> 3)
                for tile in unrolled(kernel.state_tiles):
                    tiles = BC(inputs.B.tile(tile), inputs.C.tile(tile))
                    ours = part_of(biases, VALUES, tile)
                    make_rows(tiles, tiles, kernel.makes_output, ours, record, tile, token, tile < kernel.turned_tiles)
            fence_for_async_readers()
            pipelines.inputs.commit(loads.position())
            loads.advance()


@device
def stage_bias(staged: int, rotation: Rotation, head: int, tile: int, dstate: int) -> None:
    """By a warpgroup, in the order in which `read_biases` finds them."""
    thread = cuda.threadIdx.x % WARPGROUP
    bias = rotation.C_bias if thread & TILE else rotation.B_bias
    column = tile * TILE + (thread & 28) * 2 + (thread & 32) // 8 + (thread & 3)
    set_shared_float(staged + 4 * thread, load_or_zero(bias, head, column, column < dstate))


@device
def read_biases(biases: Floats, staged: int) -> None:
    for quad in unrolled(4):
        set_quad(biases, quad, shared_float_quad(staged + 16 * (8 * quad + (cuda.threadIdx.x & 7))))


@device
def make_rows(
    source: BC, target: BC, has_C: bool, biases: Floats, record: int, tile: int, token: int, turns: bool
) -> None:
    """Of the even `token` and the next. `has_C` and `turns` must be constants."""
    element = source.B.order.element
    first_angle = 4 * (cuda.threadIdx.x & 7)
    sides = 1 + int(has_C)
    pairs = words(VALUES)
    starts = floats(QUAD)
    added = words(QUAD)
    if turns:
        set_quad(starts, 0, shared_float_quad(record + starts_offset(tile, element.size) + 4 * first_angle))
        for angle in unrolled(4):
            added[angle] = shared_word(
                record + added_offset(tile, token, first_angle + angle, element.size) + 2 * (token & 2)
            )
    for i in unrolled(2):
        for side in unrolled(sides):
            set_quad(pairs, 2 * i + side, shared_quad(source.at(side, token + i)))
    for i in unrolled(2):
        for angle in unrolled(4):
            direction = direction_of(starts[angle] + from_fixed_point(added[angle], i))
            for side in unrolled(sides):
                at, column = 4 * (2 * i + side) + angle, 8 * side + 2 * angle
                low, high = unpack(element, pairs[at])
                biased = low + biases[column], high + biases[column + 1]
                low, high = turned(biased, direction) if turns else biased
                pairs[at] = pack(element, low, high)
        for side in unrolled(sides):
            set_shared_quad(target.at(side, token + i), quad_of(pairs, 2 * i + side))
