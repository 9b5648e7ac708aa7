"""The portable chunk scan. A block of four warps walks one head tile of one sequence at a time.

The state lies in the block's scratch and passes through registers 64 columns at a time, so one
variant serves every dstate.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Pointer, device, unrolled, widen
from ssdnumba.dsl.ptx.memory import global_float_quad, set_global_float_quad, wait_for_copies
from ssdnumba.dsl.ptx.registers import Floats, floats
from ssdnumba.dsl.tiles.activations import silu
from ssdnumba.dsl.tiles.elements import load_or_zero
from ssdnumba.dsl.tiles.fragments import (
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
from ssdnumba.dsl.tiles.padded import PaddedTile, add_product, read_fragment, write_fragment
from ssdnumba.dsl.tiles.quads import quad_of, set_quad
from ssdnumba.dsl.tiles.sequences import Extent, extent_of
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, TILE_VALUES, WARPGROUP, ceil_div
from ssdnumba.dsl.tiles.tensor import Matrix, Tensor
from ssdnumba.dsl.tiles.transfers import start_load, store_tile
from ssdnumba.ops.scan.kernels.decay import HeadParams, deferred_decay, head_params
from ssdnumba.ops.scan.kernels.heads import HeadTile, head_tile_at, state_of, tokens_of
from ssdnumba.ops.scan.kernels.intervals import boundary_slot, saved_state, store_unit
from ssdnumba.ops.scan.kernels.portable.buffers import (
    PreciseDecays,
    decay_and_mask,
    fill_decays,
    precise_decays,
    tile_at,
    weigh_by_dt,
)
from ssdnumba.ops.scan.kernels.portable.config import PortableChunkScan, PortableChunkScanArguments
from ssdnumba.ops.scan.kernels.schedule import NO_SLOT
from ssdnumba.ops.scan.kernels.units import inverse_of, unit_of

X, WEIGHTED_X, B, C, SPARE = range(5)  # tiles. The spare holds the rounded state, then the scores


def portable_chunk_scan(kernel: PortableChunkScan, args: PortableChunkScanArguments) -> None:
    state = floats(TILE_VALUES)
    for chain in range(cuda.blockIdx.x, args.chains, cuda.gridDim.x):
        extent, head_tile = (
            extent_of(args.sequences, chain // args.head_tiles),
            head_tile_at(args.heads, chain % args.head_tiles),
        )
        if extent.padding:
            if args.y.present():
                _write_zeros(kernel, args, extent, head_tile)
            continue
        for column in range(0, args.heads.dstate, TILE):
            load_matrix(state, state_of(args.initial, args.heads, extent.initial_row, head_tile).from_column(column))
            _park(args, column, state)
        head = head_params(args.dt_params, extent.batch, head_tile.head)
        chunks = ceil_div(extent.stop - extent.start, CHUNK)
        for chunk in range(chunks):
            token = extent.start + CHUNK * (chunks - 1 - chunk if kernel.reverse else chunk)
            edge = token + CHUNK if kernel.reverse else token
            slot = NO_SLOT
            if args.saved.present():
                slot = boundary_slot(
                    args.intervals, chain // args.head_tiles, extent.batch, extent.start, extent.stop, edge
                )
            _scan_chunk(kernel, args, extent, head_tile, head, token, slot)
        for column in range(0, args.heads.dstate, TILE):
            _fetch(state, args, column)
            store_matrix(state_of(args.final, args.heads, extent.final_row, head_tile).from_column(column), state)


@device
def _scan_chunk(
    kernel: PortableChunkScan,
    args: PortableChunkScanArguments,
    extent: Extent,
    head_tile: HeadTile,
    head: HeadParams,
    token: int,
    slot: int,
) -> None:
    y, scores, state = floats(TILE_VALUES), floats(TILE_VALUES), floats(TILE_VALUES)
    x, weighted_x, spare = tile_at(kernel, X), tile_at(kernel, WEIGHTED_X), tile_at(kernel, SPARE)
    b, c, decays = tile_at(kernel, B), tile_at(kernel, C), precise_decays(kernel)
    count = min(CHUNK, extent.stop - token)
    clear(y)
    clear(scores)
    for column in range(0, args.heads.dstate, TILE):
        cuda.syncthreads()  # everyone is done with the tiles
        start_load(
            b, tokens_of(args.B, extent.batch, token, count, head_tile.group, args.heads.dstate).from_column(column)
        )
        start_load(
            c, tokens_of(args.C, extent.batch, token, count, head_tile.group, args.heads.dstate).from_column(column)
        )
        if column == 0:
            start_load(x, _channels(args.x, args, extent, head_tile, token))
            fill_decays(kernel, args.dt_params, head, token, count, kernel.reverse)
        _fetch(state, args, column)
        unit = unit_of(state, barrier=1) if kernel.carries_float16_gradient else 1.0
        inverse = inverse_of(unit) if kernel.carries_float16_gradient else 1.0
        scale(state, inverse)
        write_fragment(spare, state)
        scale(state, unit)
        wait_for_copies()
        cuda.syncthreads()
        if column == 0:
            _weigh_x(weighted_x, kernel)
        if slot != NO_SLOT:
            store_tile(saved_state(args.saved, args.heads, slot, head_tile).from_column(column), spare)
            if kernel.carries_float16_gradient:
                index = head_tile.head * args.heads.head_tiles_per_head + head_tile.channel // TILE
                store_unit(args.intervals, slot, index, column // TILE, unit)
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

    cuda.syncthreads()
    if args.z.present():
        start_load(b, _channels(args.z, args, extent, head_tile, token))
    weigh_by_dt(scores, decays, kernel.reverse)
    upper, lower = own_diagonal(scores)
    store_diagonal(decays.diagonal, upper, lower)
    decay_and_mask(scores, decays, kernel.reverse, diagonal=False)
    scale_rows(y, at_rows(decays.vectors.out_of_state))
    write_fragment(spare, scores)
    cuda.syncwarp()  # a warp reads only its own rows of the scores
    add_product(y, spare, x, TILE)
    _skip_and_gate(y, kernel, args, head_tile)
    write_fragment(c, y)
    cuda.syncthreads()
    store_tile(_channels(args.y, args, extent, head_tile, token), c)


@device
def _channels(
    tensor: Tensor, args: PortableChunkScanArguments, extent: Extent, head_tile: HeadTile, token: int
) -> Matrix:
    count = min(CHUNK, extent.stop - token)
    return tokens_of(tensor, extent.batch, token, count, head_tile.head, args.heads.headdim).from_column(
        head_tile.channel
    )


@device
def _weigh_x(target: PaddedTile, kernel: PortableChunkScan) -> None:
    values = floats(TILE_VALUES)
    read_fragment(values, tile_at(kernel, X))
    scale_rows(values, at_rows(precise_decays(kernel).vectors.into_state))
    write_fragment(target, values)
    cuda.syncthreads()


@device
def _decay(state: Floats, decays: PreciseDecays) -> None:
    rounded, error = decays.across_chunk()
    for i in range(len(state)):
        state[i] = cuda.fma(state[i], rounded, state[i] * error)


@device
def _skip_and_gate(y: Floats, kernel: PortableChunkScan, args: PortableChunkScanArguments, head_tile: HeadTile) -> None:
    values, own = floats(TILE_VALUES), at_rows(precise_decays(kernel).diagonal)
    read_fragment(values, tile_at(kernel, X))
    for j in unrolled(TILE // 8):
        for e in range(2):
            channel = head_tile.channel + fragment_column() + 8 * j + e
            skip = load_or_zero(args.D, head_tile.head, channel, channel < args.heads.headdim)
            for i in range(2):
                y[4 * j + 2 * i + e] += (own[i] + skip) * values[4 * j + 2 * i + e]
    if args.z.present():
        wait_for_copies()
        cuda.syncthreads()
        read_fragment(values, tile_at(kernel, B))
        for i in unrolled(len(y)):
            y[i] *= silu(values[i])


@device
def _write_zeros(
    kernel: PortableChunkScan, args: PortableChunkScanArguments, extent: Extent, head_tile: HeadTile
) -> None:
    zeros = floats(TILE_VALUES)
    clear(zeros)
    cuda.syncthreads()
    write_fragment(tile_at(kernel, C), zeros)
    cuda.syncthreads()
    for token in range(extent.start, extent.stop, CHUNK):
        store_tile(_channels(args.y, args, extent, head_tile, token), tile_at(kernel, C))


@device
def _scratch_at(args: PortableChunkScanArguments, column: int) -> Pointer:
    """The state lies in register order, so each thread reads only what it wrote."""
    part = widen(cuda.blockIdx.x) * ceil_div(args.heads.dstate, TILE) + column // TILE
    return args.scratch + part * (4 * TILE * TILE) + 16 * cuda.threadIdx.x


@device
def _park(args: PortableChunkScanArguments, column: int, state: Floats) -> None:
    for i in unrolled(len(state) // 4):
        set_global_float_quad(_scratch_at(args, column) + 16 * WARPGROUP * i, quad_of(state, i))


@device
def _fetch(state: Floats, args: PortableChunkScanArguments, column: int) -> None:
    for i in unrolled(len(state) // 4):
        set_quad(state, i, global_float_quad(_scratch_at(args, column) + 16 * WARPGROUP * i))
