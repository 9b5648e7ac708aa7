"""The sweep's first warpgroup. Each of its warps moves one kind of data."""

from ssdnumba.kernels.arguments import SUMMARISE, Heads
from ssdnumba.kernels.hopper.buffers import (
    gate_at,
    is_saved,
    output_at,
    post_piece,
    rings_of,
    saved_slot,
    stage_at,
    take_piece,
)
from ssdnumba.kernels.hopper.config import Sweep, SweepArguments
from ssdnumba.kernels.schedule import NO_SLOT, PADDING, Piece, Share, continues, piece_at, share_of
from ssdnumba.kernels.sequences import NO_ROW, Strip, strip_at
from ssdnumba.ptx.arithmetic import opaque
from ssdnumba.ptx.barriers import arrive_expecting, fence_for_async_readers, take_ticket
from ssdnumba.ptx.memory import set_global_half_if, set_global_word
from ssdnumba.ptx.registers import floats, words
from ssdnumba.ptx.threads import block_index, elected, lane_index, uniform, wait_for_earlier_kernels
from ssdnumba.ptx.tma import Coordinates, commit_stores, load_box, store_box, wait_until_stores_have_read
from ssdnumba.runtime.language import TensorMap, device
from ssdnumba.tiles.boxes import Rows, corner, rows_from, rows_of
from ssdnumba.tiles.decay import (
    LANE_TOKENS,
    RAW_WORDS,
    decode_steps,
    deferred_log,
    fetch_steps,
    head_steps,
    store_decays,
    sum_logs,
)
from ssdnumba.tiles.sizes import BLOCK_BYTES, TILE, WARP

Strips = tuple[Strip, Strip]


@device
def _strips_of(kernel: Sweep, heads: Heads, piece: Piece) -> Strips:
    first = piece.lane * kernel.strips
    return strip_at(heads, first), strip_at(heads, first + kernel.strips - 1)


@device
def _rows_of_tile(kernel: Sweep, args: SweepArguments, piece: Piece, tile: int) -> Rows:
    token, count = piece.tokens(tile, kernel.reverse)
    return rows_of(args.sequences.packed(), piece.batch, token, count)


@device
def claim_share(args: SweepArguments) -> Share:
    block, sequences = block_index(), args.sequences
    has_indices = sequences.packed() or sequences.initial_rows.present() or sequences.final_rows.present()
    if has_indices or args.carry.flags != 0:
        wait_for_earlier_kernels()
    if args.carry.tickets != 0:  # with shares dealt in order of arrival, a block waits only for one that already runs
        block = uniform(take_ticket(args.carry.tickets) if lane_index() == 0 else 0)
    share = share_of(args.schedule, args.sequences, block)
    if args.schedule.handover == SUMMARISE and elected():
        set_global_word(args.carry.flags + 4 * block, int(continues(share)))
    return share


@device
def load_inputs(kernel: Sweep, args: SweepArguments, share: Share, pieces: int) -> None:
    """Work out each piece, tell the other warps, and load its x, B and C."""
    turn = 0
    for index in range(pieces):
        piece = piece_at(args.schedule, args.sequences, share, index)
        strips = _strips_of(kernel, args.heads, piece)
        wait_for_earlier_kernels()  # no other warp touches memory before it has a piece
        if piece.sequence == PADDING:
            _write_zeros(kernel, args, piece, strips)
            piece = Piece(0, 0, 0, 0, 0, 0, 0, 0, NO_ROW, NO_SLOT, NO_ROW, NO_SLOT)
        post_piece(kernel, index, piece)
        for tile in range(piece.first_tile, piece.end_tile):
            _load_stage(kernel, args, piece, strips, tile, turn)
            turn += 1


@device
def _load_stage(kernel: Sweep, args: SweepArguments, piece: Piece, strips: Strips, tile: int, turn: int) -> None:
    ring, order, rows = rings_of(kernel).inputs, kernel.input_order, _rows_of_tile(kernel, args, piece, tile)
    needs_C = kernel.makes_output and tile >= piece.first_output_tile
    stage, full = stage_at(kernel, ring.wait_until_empty(turn), 0), ring.full_barrier(turn)
    if elected():
        arrive_expecting(full, BLOCK_BYTES * (kernel.strips + kernel.state_blocks * (2 if needs_C else 1)))
        for i in range(kernel.strips):
            at = corner(order, rows, strips[i].head, strips[i].channel)
            load_box(stage.x.block(i).address, args.maps.x, at, full)
        for i in range(kernel.state_blocks):
            at = corner(order, rows, strips[0].group, i * TILE)
            load_box(stage.B.block(i).address, args.maps.B, at, full)
            if needs_C:
                load_box(stage.C.block(i).address, args.maps.C, at, full)


@device
def _write_zeros(kernel: Sweep, args: SweepArguments, piece: Piece, strips: Strips) -> None:
    if not kernel.makes_output:
        return
    stop = min(piece.stop, piece.start + piece.end_tile * TILE)  # zeros need no order, so also in reverse
    for token in range(piece.start + piece.first_output_tile * TILE, stop):
        for i in range(kernel.strips):
            for half in range(TILE // WARP):
                channel = strips[i].channel + half * WARP + lane_index()
                address = args.y.at(piece.batch, token, strips[i].head, channel)
                set_global_half_if(channel < args.heads.headdim, address, 0)


@device
def sum_decays(kernel: Sweep, args: SweepArguments, pieces: int, rank: int) -> None:
    """Turn dt into each stage's decays, half a warp for each strip. Two such warps take turns."""
    raw, arrived, dt = words(RAW_WORDS), words(RAW_WORDS), floats(LANE_TOKENS)
    sums, to_end = floats(LANE_TOKENS), floats(LANE_TOKENS)  # float64 would wait for the tensor cores' pipe
    ring, steps, stride = rings_of(kernel).inputs, args.steps, kernel.decay_warps
    strip = min(lane_index() >> 4, kernel.strips - 1)
    turn, tiles_before = rank, 0
    for index in range(pieces):
        piece = take_piece(kernel, index)
        head = strip_at(args.heads, piece.lane * kernel.strips + strip).head
        first = piece.first_tile + turn - tiles_before
        token, count = piece.tokens(first, kernel.reverse)
        fetch_steps(raw, steps, piece.batch, head, token, count)
        constants = head_steps(steps, piece.batch, head)
        for tile in range(first, piece.end_tile, stride):
            for i in range(len(raw)):
                arrived[i] = opaque(raw[i])
            token, next_count = piece.tokens(tile + stride, kernel.reverse)
            fetch_steps(raw, steps, piece.batch, head, token, next_count)  # the arithmetic below hides its latency
            decode_steps(dt, sums, arrived, steps, constants, count)
            sum_logs(sums, to_end, kernel.is_float16)
            count = next_count
            deferred = deferred_log(sums) if kernel.carries_float16_gradient else 0.0
            stage = stage_at(kernel, ring.wait_until_empty(turn), strip)
            if lane_index() < 16 * kernel.strips:
                store_decays(stage.decays, dt, sums, to_end, deferred, kernel.reverse)
            ring.publish(turn)
            turn += stride
        tiles_before += piece.end_tile - piece.first_tile


@device
def store_outputs(kernel: Sweep, args: SweepArguments, pieces: int) -> None:
    turn, order = 0, kernel.output_order
    for index in range(pieces):
        piece = take_piece(kernel, index)
        one, other = _strips_of(kernel, args.heads, piece)
        for tile in range(piece.first_output_tile, piece.end_tile):
            if is_saved(kernel, args.spans, piece, tile):
                slot = saved_slot(kernel, args.spans, piece, tile)
                for block in range(kernel.state_blocks):
                    first = corner(order, rows_from(slot, one.channel), one.head, block * TILE)
                    second = corner(order, rows_from(slot, other.channel), other.head, block * TILE)
                    _store_strips(kernel, args.maps.saved, turn, first, second)
                    turn += 1
            if kernel.makes_output:
                rows = _rows_of_tile(kernel, args, piece, tile)
                first = corner(order, rows, one.head, one.channel)
                second = corner(order, rows, other.head, other.channel)
                _store_strips(kernel, args.maps.y, turn, first, second)
                turn += 1


@device
def _store_strips(kernel: Sweep, tensor: TensorMap, turn: int, first: Coordinates, second: Coordinates) -> None:
    ring = rings_of(kernel).outputs
    slot = ring.wait_until_full(turn)
    if elected():
        fence_for_async_readers()  # here and not in the writers, whose time is dearer
        store_box(output_at(kernel, slot, 0).address, tensor, first)
        if kernel.strips == 2:
            store_box(output_at(kernel, slot, 1).address, tensor, second)
        commit_stores()
        wait_until_stores_have_read()
    ring.release(turn)


@device
def load_gates(kernel: Sweep, args: SweepArguments, pieces: int) -> None:
    rings, turn = rings_of(kernel), 0
    for index in range(pieces):
        piece = take_piece(kernel, index)
        strips = _strips_of(kernel, args.heads, piece)
        for tile in range(piece.first_output_tile, piece.end_tile):
            rows = _rows_of_tile(kernel, args, piece, tile)
            slot, full = rings.outputs.wait_until_empty(turn), rings.gates.full_barrier(turn)
            if elected():
                arrive_expecting(full, BLOCK_BYTES * kernel.strips)
                for i in range(kernel.strips):
                    at = corner(kernel.input_order, rows, strips[i].head, strips[i].channel)
                    load_box(gate_at(kernel, slot, i).address, args.maps.z, at, full)
            turn += 1
