"""The portable chunk scan. A block of four warps walks one head tile at a time, as the schedule says.

The state lies in the block's scratch and passes through registers 64 columns at a time, so one
variant serves every dstate.
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Pointer, device, to_double, to_single, unrolled, widen
from ssdnumba.dsl.ptx.memory import (
    FloatPair,
    global_float_if,
    set_shared_quad,
    set_shared_word,
    shared_memory,
    shared_quad,
    shared_word,
    wait_for_copies,
)
from ssdnumba.dsl.ptx.registers import Floats, floats, words
from ssdnumba.dsl.tiles.activations import silu, through_gate
from ssdnumba.dsl.tiles.elements import load_or_zero
from ssdnumba.dsl.tiles.fragments import (
    at_rows,
    clear,
    fragment_column,
    fragment_row,
    load_matrix,
    own_diagonal,
    scale,
    scale_rows,
    store_diagonal,
    store_matrix,
)
from ssdnumba.dsl.tiles.padded import add_product, add_weighted_product, read_fragment, write_fragment
from ssdnumba.dsl.tiles.sequences import NO_ROW
from ssdnumba.dsl.tiles.sizes import TILE, TILE_VALUES, WARP, ceil_div
from ssdnumba.dsl.tiles.tensor import Matrix, Tensor, tokens_of
from ssdnumba.dsl.tiles.transfers import load_in_register_order, start_load, store_in_register_order, store_tile
from ssdnumba.ops.scan.kernels.arguments import Schedule
from ssdnumba.ops.scan.kernels.decay import RAW_WORDS, HeadParams, deferred_decay, fetch_dt, head_params
from ssdnumba.ops.scan.kernels.handover import Handover, claim_work_range
from ssdnumba.ops.scan.kernels.heads import HeadTile, head_tile_at, state_of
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
from ssdnumba.ops.scan.kernels.portable.scores import scores_at
from ssdnumba.ops.scan.kernels.schedule import (
    NO_SLOT,
    PADDING,
    Cut,
    WorkRange,
    WorkTile,
    settled,
    work_tile_at,
    work_tile_count,
)
from ssdnumba.ops.scan.kernels.snapshots import first_snapshot, snapshot_end, snapshot_row, with_a_chunk
from ssdnumba.ops.scan.kernels.units import inverse_of, unit_of

X, B, C, SPARE = range(4)  # tiles. The spare holds the rounded state, then the scores


class Chunk(NamedTuple):
    """Some tokens of one head tile, and what to make of them."""

    head_tile: HeadTile
    head: HeadParams
    token: int
    tokens: int
    has_output: bool
    saved_slot: int  # for the state that enters
    snapshot: int  # the row that gets the state that leaves, which is then not kept; or NO_ROW


def portable_chunk_scan(kernel: PortableChunkScan, args: PortableChunkScanArguments) -> None:
    state, schedule = floats(TILE_VALUES), settled(args.schedule)
    work_range = _work_range_of_block(kernel, args, schedule)
    handover = Handover(args.states, args.heads, schedule.handover, 1, 0)
    for index in range(work_tile_count(schedule, args.sequences, work_range)):
        work = work_tile_at(schedule, args.sequences, work_range, index)
        if work.sequence == PADDING:
            _write_zeros(kernel, args, work)
            continue
        source = handover.await_source(work)
        for column in range(0, args.heads.dstate, TILE):
            load_matrix(state, source.from_column(column))
            store_in_register_order(_scratch_at(args, column), state)
        decay = _scan_work_tile(kernel, args, with_a_chunk(work) if args.snapshots.pool else work)
        for column in range(0, args.heads.dstate, TILE):
            load_in_register_order(state, _scratch_at(args, column))
            store_matrix(handover.sink(work).from_column(column), state)
        handover.pass_on(work, decay)


@device
def _work_range_of_block(kernel: PortableChunkScan, args: PortableChunkScanArguments, schedule: Schedule) -> WorkRange:
    address = shared_memory() + kernel.work_range_offset
    if cuda.threadIdx.x < WARP:
        block, begin, end = claim_work_range(schedule, args.sequences, args.states.carry)
        if cuda.laneid == 0:
            set_shared_quad(address, (begin.chain, begin.chunk, end.chain, end.chunk))
            set_shared_word(address + 16, block)
    cuda.syncthreads()
    cuts = shared_quad(address)
    return WorkRange(shared_word(address + 16), Cut(cuts[0], cuts[1]), Cut(cuts[2], cuts[3]))


@device
def _scan_work_tile(kernel: PortableChunkScan, args: PortableChunkScanArguments, work: WorkTile) -> float:
    """Returns the decay over all its chunks."""
    head_tile, decay, index = head_tile_at(args.heads, work.bundle), to_double(1.0), work.first_chunk
    head, snapshot = head_params(args.dt_params, work.batch, head_tile.head), first_snapshot(args.snapshots, work)
    while index < work.end_chunk:
        (token, tokens), end = work.tokens(index, kernel.reverse), snapshot_end(args.snapshots, work, snapshot)
        is_ours, slot = index >= work.first_output_chunk, NO_SLOT
        is_snapshot = is_ours and end <= token + tokens
        if is_ours and args.saved.present():
            edge = token + tokens if kernel.reverse else token
            slot = boundary_slot(args.intervals, work.sequence, work.batch, work.start, work.stop, edge)
        chunk = Chunk(head_tile, head, token, tokens, is_ours and args.y.present(), slot, NO_ROW)
        if is_snapshot:  # the same chunk, cut short
            chunk = Chunk(head_tile, head, token, end - token, False, NO_SLOT, snapshot_row(args.snapshots, snapshot))
        _scan_chunk(kernel, args, work, chunk)
        if not is_ours:
            decays = precise_decays(kernel)
            rounded, error = decays.across_chunk()
            decay *= to_double(rounded) + to_double(error)
            if kernel.carries_float16_gradient:
                decay *= deferred_decay(decays.vectors)
        index, snapshot = index + int(not is_snapshot), snapshot + int(is_snapshot)
    return to_single(decay)


@device
def _scan_chunk(kernel: PortableChunkScan, args: PortableChunkScanArguments, work: WorkTile, chunk: Chunk) -> None:
    y, scores, state = floats(TILE_VALUES), floats(TILE_VALUES), floats(TILE_VALUES)
    x, spare = tile_at(kernel, X), tile_at(kernel, SPARE)
    b, c, decays, head_tile = tile_at(kernel, B), tile_at(kernel, C), precise_decays(kernel), chunk.head_tile
    clear(y)
    clear(scores)
    if chunk.has_output and chunk.tokens > 0 and args.scores.present():
        load_in_register_order(scores, scores_at(args.scores, args.sequences, work, chunk.token, head_tile.group))
    for column in range(0, args.heads.dstate, TILE):
        raw_dt = words(RAW_WORDS)
        fetch_dt(raw_dt, args.dt_params, work.batch, head_tile.head, chunk.token, 0 if column else chunk.tokens)
        load_in_register_order(state, _scratch_at(args, column))
        cuda.syncthreads()  # everyone is done with the tiles
        start_load(b, _of_group(args.B, args, chunk).from_column(column))
        if chunk.has_output:
            start_load(c, _of_group(args.C, args, chunk).from_column(column))
        if column == 0:
            start_load(x, _channels(args.x, args, chunk))
            fill_decays(kernel, raw_dt, args.dt_params, chunk.head, chunk.tokens, kernel.reverse)
        unit = unit_of(state, barrier=1, warpgroups=1) if kernel.carries_float16_gradient else 1.0
        inverse = inverse_of(unit) if kernel.carries_float16_gradient else 1.0
        scale(state, inverse)
        if chunk.has_output or chunk.saved_slot != NO_SLOT:
            write_fragment(spare, state)
        scale(state, unit)
        wait_for_copies()
        cuda.syncthreads()
        if chunk.saved_slot != NO_SLOT:
            store_tile(saved_state(args.saved, args.heads, chunk.saved_slot, head_tile).from_column(column), spare)
            if kernel.carries_float16_gradient:
                index = head_tile.head * args.heads.head_tiles_per_head + head_tile.channel // TILE
                store_unit(args.intervals, chunk.saved_slot, index, column // TILE, unit)
        _advance(state, kernel, decays)
        if chunk.snapshot == NO_ROW:
            store_in_register_order(_scratch_at(args, column), state)
        else:
            store_matrix(
                state_of(args.snapshots.states, args.heads, chunk.snapshot, head_tile).from_column(column), state
            )
        if chunk.has_output:
            if not args.scores.present():
                add_product(scores, c, b.transposed(), TILE)
            scale(y, inverse)
            add_product(y, c, spare.transposed(), TILE)
            scale(y, unit)
    if not chunk.has_output:
        return
    cuda.syncthreads()
    if args.z.present():
        start_load(b, _channels(args.z, args, chunk))
    if not kernel.reverse and args.dy.present():
        start_load(c, _channels(args.dy, args, chunk))
    products, own_dt = own_diagonal(scores), _own_dt(args, chunk, decays)
    store_diagonal(decays.diagonal, products[0] * own_dt[0], products[1] * own_dt[1])
    weigh_by_dt(scores, decays, kernel.reverse)
    decay_and_mask(scores, decays, kernel.reverse, diagonal=False)
    scale_rows(y, at_rows(decays.vectors.out_of_state))
    write_fragment(spare, scores)
    cuda.syncwarp()  # a warp reads only its own rows of the scores
    add_product(y, spare, x, TILE)
    _skip(y, kernel, args, head_tile)
    if not kernel.reverse and args.z.present():
        _gate(y, kernel, args)
    write_fragment(c, y)
    cuda.syncthreads()
    store_tile(_channels(args.y, args, chunk), c)
    if not kernel.reverse and args.dy.present():
        store_tile(_channels(args.dz, args, chunk), b)


@device
def _own_dt(args: PortableChunkScanArguments, chunk: Chunk, decays: PreciseDecays) -> FloatPair:
    """At this thread's two rows."""
    if not args.own_dt.present():
        return at_rows(decays.vectors.dt)
    row = fragment_row()
    address = args.own_dt.at(chunk.head.batch, chunk.token + row, chunk.head.head, 0)
    upper = global_float_if(row < chunk.tokens, address)
    return upper, global_float_if(row + 8 < chunk.tokens, address + 8 * args.own_dt.strides[1])


@device
def _channels(tensor: Tensor, args: PortableChunkScanArguments, chunk: Chunk) -> Matrix:
    whole = tokens_of(tensor, chunk.head.batch, chunk.token, chunk.tokens, chunk.head_tile.head, args.heads.headdim)
    return whole.from_column(chunk.head_tile.channel)


@device
def _of_group(tensor: Tensor, args: PortableChunkScanArguments, chunk: Chunk) -> Matrix:
    return tokens_of(tensor, chunk.head.batch, chunk.token, chunk.tokens, chunk.head_tile.group, args.heads.dstate)


@device
def _advance(state: Floats, kernel: PortableChunkScan, decays: PreciseDecays) -> None:
    """Tensor cores round their sums towards zero, which must not pile up from chunk to chunk."""
    added, (rounded, error) = floats(TILE_VALUES), decays.across_chunk()
    clear(added)
    add_weighted_product(added, tile_at(kernel, X).transposed(), decays.vectors.into_state, tile_at(kernel, B), TILE)
    for i in range(len(state)):
        state[i] = cuda.fma(state[i], rounded, cuda.fma(state[i], error, added[i]))
    if kernel.carries_float16_gradient:
        scale(state, deferred_decay(decays.vectors))


@device
def _skip(y: Floats, kernel: PortableChunkScan, args: PortableChunkScanArguments, head_tile: HeadTile) -> None:
    """With each token's share in its own output."""
    values, own, per_channel = floats(TILE_VALUES), at_rows(precise_decays(kernel).diagonal), args.D.strides[1] != 0
    skip = load_or_zero(args.D, head_tile.head, 0, not per_channel)
    read_fragment(values, tile_at(kernel, X))
    for i in unrolled(len(y)):
        y[i] = cuda.fma((own[1] if i & 2 else own[0]) + skip, values[i], y[i])
    if per_channel:
        for j in unrolled(TILE // 8):
            for e in range(2):
                channel = head_tile.channel + fragment_column() + 8 * j + e
                skip = load_or_zero(args.D, head_tile.head, channel, channel < args.heads.headdim)
                for i in range(2):
                    y[4 * j + 2 * i + e] += skip * values[4 * j + 2 * i + e]


@device
def _gate(y: Floats, kernel: PortableChunkScan, args: PortableChunkScanArguments) -> None:
    """With dy, y becomes g and z becomes dz."""
    z, dy = floats(TILE_VALUES), floats(TILE_VALUES)
    wait_for_copies()
    cuda.syncthreads()
    read_fragment(z, tile_at(kernel, B))
    if args.dy.present():
        read_fragment(dy, tile_at(kernel, C))
        for i in unrolled(len(y)):
            y[i], z[i] = through_gate(dy[i], z[i], y[i])
        write_fragment(tile_at(kernel, B), z)
    else:
        for i in unrolled(len(y)):
            y[i] *= silu(z[i])


@device
def _write_zeros(kernel: PortableChunkScan, args: PortableChunkScanArguments, work: WorkTile) -> None:
    zeros, head_tile = floats(TILE_VALUES), head_tile_at(args.heads, work.bundle)
    clear(zeros)
    cuda.syncthreads()
    write_fragment(tile_at(kernel, C), zeros)
    cuda.syncthreads()
    for index in range(work.first_output_chunk, work.end_chunk):
        token, tokens = work.tokens(index, reverse=False)
        chunk = Chunk(head_tile, HeadParams(work.batch, 0, 0.0, 0.0), token, tokens, True, NO_SLOT, NO_ROW)
        for target in (args.y, args.dz):
            if target.present():
                store_tile(_channels(target, args, chunk), tile_at(kernel, C))


@device
def _scratch_at(args: PortableChunkScanArguments, column: int) -> Pointer:
    part = widen(cuda.blockIdx.x) * ceil_div(args.heads.dstate, TILE) + column // TILE
    return args.scratch + part * (4 * TILE * TILE)
