"""The portable sweep. A block of four warps walks one strip of one sequence at a time.

The state lies in the block's scratch and passes through registers 64 columns at a time, so one
variant serves every dstate.
"""

from ssdnumba.kernels.portable.buffers import (
    PreciseDecays,
    decay_and_mask,
    fill_decays,
    precise_decays,
    tile_at,
    weigh_by_step,
)
from ssdnumba.kernels.portable.config import PortableSweep, PortableSweepArguments
from ssdnumba.kernels.schedule import NO_SLOT
from ssdnumba.kernels.sequences import Extent, Strip, extent_of, state_of, strip_at, tokens_of
from ssdnumba.kernels.spans import boundary_slot, saved_state, store_unit
from ssdnumba.ptx.arithmetic import fma
from ssdnumba.ptx.memory import global_float_quad, set_global_float_quad, wait_for_copies
from ssdnumba.ptx.registers import Floats, floats
from ssdnumba.ptx.threads import block_count, block_index, sync_block, sync_warp, thread_index
from ssdnumba.runtime.language import Pointer, device, unrolled, widen
from ssdnumba.tiles.activations import silu
from ssdnumba.tiles.decay import HeadSteps, deferred_decay, head_steps
from ssdnumba.tiles.elements import load_or_zero
from ssdnumba.tiles.fragments import (
    at_rows,
    clear,
    fragment_column,
    load_matrix,
    own_diagonal,
    scale,
    scale_rows,
    store_diagonal,
    store_matrix,
)
from ssdnumba.tiles.padded import PaddedTile, add_product, read_fragment, write_fragment
from ssdnumba.tiles.quads import quad_of, set_quad
from ssdnumba.tiles.sizes import TILE, TILE_VALUES, WARPGROUP, ceil_div
from ssdnumba.tiles.tensor import Matrix, Tensor
from ssdnumba.tiles.transfers import start_load, store_tile
from ssdnumba.tiles.units import inverse_of, unit_of

X, WEIGHTED_X, B, C, SPARE = range(5)  # tiles. The spare holds the rounded state, then the scores


def portable_sweep(kernel: PortableSweep, args: PortableSweepArguments) -> None:
    state = floats(TILE_VALUES)
    for chain in range(block_index(), args.chains, block_count()):
        extent, strip = extent_of(args.sequences, chain // args.strips), strip_at(args.heads, chain % args.strips)
        if extent.padding:
            if args.y.present():
                _write_zeros(kernel, args, extent, strip)
            continue
        for column in range(0, args.heads.dstate, TILE):
            load_matrix(state, state_of(args.initial, args.heads, extent.initial_row, strip).from_column(column))
            _park(args, column, state)
        head = head_steps(args.steps, extent.batch, strip.head)
        tiles = ceil_div(extent.stop - extent.start, TILE)
        for tile in range(tiles):
            token = extent.start + TILE * (tiles - 1 - tile if kernel.reverse else tile)
            edge = token + TILE if kernel.reverse else token
            slot = NO_SLOT
            if args.saved.present():
                slot = boundary_slot(args.spans, chain // args.strips, extent.batch, extent.start, extent.stop, edge)
            _scan_tile(kernel, args, extent, strip, head, token, slot)
        for column in range(0, args.heads.dstate, TILE):
            _fetch(state, args, column)
            store_matrix(state_of(args.final, args.heads, extent.final_row, strip).from_column(column), state)


@device
def _scan_tile(
    kernel: PortableSweep,
    args: PortableSweepArguments,
    extent: Extent,
    strip: Strip,
    head: HeadSteps,
    token: int,
    slot: int,
) -> None:
    y, scores, state = floats(TILE_VALUES), floats(TILE_VALUES), floats(TILE_VALUES)
    x, weighted_x, spare = tile_at(kernel, X), tile_at(kernel, WEIGHTED_X), tile_at(kernel, SPARE)
    b, c, decays = tile_at(kernel, B), tile_at(kernel, C), precise_decays(kernel)
    count = min(TILE, extent.stop - token)
    clear(y)
    clear(scores)
    for column in range(0, args.heads.dstate, TILE):
        sync_block()  # everyone is done with the tiles
        start_load(b, tokens_of(args.B, extent.batch, token, count, strip.group, args.heads.dstate).from_column(column))
        start_load(c, tokens_of(args.C, extent.batch, token, count, strip.group, args.heads.dstate).from_column(column))
        if column == 0:
            start_load(x, _channels(args.x, args, extent, strip, token))
            fill_decays(kernel, args.steps, head, token, count, kernel.reverse)
        _fetch(state, args, column)
        unit = unit_of(state, 1) if kernel.carries_float16_gradient else 1.0
        inverse = inverse_of(unit) if kernel.carries_float16_gradient else 1.0
        scale(state, inverse)
        write_fragment(spare, state)
        scale(state, unit)
        wait_for_copies()
        sync_block()
        if column == 0:
            _weigh_x(weighted_x, kernel)
        if slot != NO_SLOT:
            store_tile(saved_state(args.saved, args.heads, slot, strip).from_column(column), spare)
            if kernel.carries_float16_gradient:
                index = strip.head * args.heads.strips_per_head + strip.channel // TILE
                store_unit(args.spans, slot, index, column // TILE, unit)
        if args.y.present():
            add_product(scores, c, b.transposed(), TILE)
            scale(y, inverse)
            add_product(y, c, spare.transposed(), TILE)
            scale(y, unit)
        _decay(state, decays)
        add_product(state, weighted_x.transposed(), b, TILE)
        if kernel.carries_float16_gradient:
            scale(state, deferred_decay(decays.vectors))
        _park(args, column, state)
    if not args.y.present():
        return

    sync_block()
    if args.z.present():
        start_load(b, _channels(args.z, args, extent, strip, token))
    weigh_by_step(scores, decays, kernel.reverse)
    upper, lower = own_diagonal(scores)
    store_diagonal(decays.diagonal, upper, lower)
    decay_and_mask(scores, decays, kernel.reverse, False)
    scale_rows(y, at_rows(decays.vectors.out_of_state))
    write_fragment(spare, scores)
    sync_warp()  # a warp reads only its own rows of the scores
    add_product(y, spare, x, TILE)
    _skip_and_gate(y, kernel, args, strip)
    write_fragment(c, y)
    sync_block()
    store_tile(_channels(args.y, args, extent, strip, token), c)


@device
def _channels(tensor: Tensor, args: PortableSweepArguments, extent: Extent, strip: Strip, token: int) -> Matrix:
    count = min(TILE, extent.stop - token)
    return tokens_of(tensor, extent.batch, token, count, strip.head, args.heads.headdim).from_column(strip.channel)


@device
def _weigh_x(target: PaddedTile, kernel: PortableSweep) -> None:
    values = floats(TILE_VALUES)
    read_fragment(values, tile_at(kernel, X))
    scale_rows(values, at_rows(precise_decays(kernel).vectors.into_state))
    write_fragment(target, values)
    sync_block()


@device
def _decay(state: Floats, decays: PreciseDecays) -> None:
    rounded, error = decays.across_tile()
    for i in range(len(state)):
        state[i] = fma(state[i], rounded, state[i] * error)


@device
def _skip_and_gate(y: Floats, kernel: PortableSweep, args: PortableSweepArguments, strip: Strip) -> None:
    values, own = floats(TILE_VALUES), at_rows(precise_decays(kernel).diagonal)
    read_fragment(values, tile_at(kernel, X))
    for j in unrolled(TILE // 8):
        for e in range(2):
            channel = strip.channel + fragment_column() + 8 * j + e
            skip = load_or_zero(args.D, strip.head, channel, channel < args.heads.headdim)
            for i in range(2):
                y[4 * j + 2 * i + e] += (own[i] + skip) * values[4 * j + 2 * i + e]
    if args.z.present():
        wait_for_copies()
        sync_block()
        read_fragment(values, tile_at(kernel, B))
        for i in unrolled(len(y)):
            y[i] *= silu(values[i])


@device
def _write_zeros(kernel: PortableSweep, args: PortableSweepArguments, extent: Extent, strip: Strip) -> None:
    zeros = floats(TILE_VALUES)
    clear(zeros)
    sync_block()
    write_fragment(tile_at(kernel, C), zeros)
    sync_block()
    for token in range(extent.start, extent.stop, TILE):
        store_tile(_channels(args.y, args, extent, strip, token), tile_at(kernel, C))


@device
def _scratch_at(args: PortableSweepArguments, column: int) -> Pointer:
    """The state lies in register order, so each thread reads only what it wrote."""
    part = widen(block_index()) * ceil_div(args.heads.dstate, TILE) + column // TILE
    return args.scratch + part * (4 * TILE * TILE) + 16 * thread_index()


@device
def _park(args: PortableSweepArguments, column: int, state: Floats) -> None:
    for i in unrolled(len(state) // 4):
        set_global_float_quad(_scratch_at(args, column) + 16 * WARPGROUP * i, quad_of(state, i))


@device
def _fetch(state: Floats, args: PortableSweepArguments, column: int) -> None:
    for i in unrolled(len(state) // 4):
        set_quad(state, i, global_float_quad(_scratch_at(args, column) + 16 * WARPGROUP * i))
