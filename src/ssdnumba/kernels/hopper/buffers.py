"""The sweep's shared memory: its tiles, the rings that guard them, and the queue of pieces."""

from typing import NamedTuple

from ssdnumba.kernels.arguments import Spans
from ssdnumba.kernels.hopper.config import (
    MAX_OUTPUT_SLOTS,
    MAX_STAGES,
    PIECE_BYTES,
    PIECE_SLOTS,
    SCORE_SLOTS,
    SPAN,
    Y_SLOTS,
    Sweep,
)
from ssdnumba.kernels.schedule import Piece
from ssdnumba.kernels.spans import boundary_slot
from ssdnumba.ptx.memory import set_shared_quad, shared_memory, shared_quad
from ssdnumba.ptx.threads import elected, uniform
from ssdnumba.runtime.language import device
from ssdnumba.tiles.decay import Decays, decays_at, tile_decay_at
from ssdnumba.tiles.ring import Ring
from ssdnumba.tiles.sizes import BLOCK_BYTES, DECAYS_BYTES, TILE, ceil_div
from ssdnumba.tiles.swizzled import Tile

QUEUE_OFFSET = 16 * (MAX_STAGES + SCORE_SLOTS + MAX_OUTPUT_SLOTS + Y_SLOTS + PIECE_SLOTS)


class Stage(NamedTuple):
    """The inputs of one tile for one strip, as (token, channel)."""

    B: Tile
    C: Tile
    x: Tile
    decays: Decays
    tile_decay: int  # the address of 2**s_last


class Scores(NamedTuple):
    """What each token of a tile gives to each output, for one strip."""

    others: Tile  # (input token, output token); 0 on the diagonal and below
    # A token's share in its own output, with D if that is per head. It stays float32: it often
    # dominates y, and then no other term averages its rounding away.
    diagonal: int


class Rings(NamedTuple):
    inputs: Ring  # loader and decay warp -> scores and strips. It turns at every tile
    scores: Ring  # scores -> strips. It turns at every tile with an output
    outputs: Ring  # strips -> storer. It turns at those tiles too, and at each block of a saved state
    gates: Ring  # gate loader -> strips. z arrives in the buffer that y will leave from
    pieces: Ring  # loader -> all others


@device
def rings_of(kernel: Sweep) -> Rings:
    inputs = shared_memory() + kernel.control_offset
    scores = inputs + 16 * MAX_STAGES
    outputs = scores + 16 * SCORE_SLOTS
    gates = outputs + 16 * MAX_OUTPUT_SLOTS
    pieces = gates + 16 * Y_SLOTS
    return Rings(
        Ring(inputs, kernel.stages), Ring(scores, SCORE_SLOTS), Ring(outputs, kernel.output_slots),
        Ring(gates, Y_SLOTS), Ring(pieces, PIECE_SLOTS),
    )  # fmt: skip


@device
def set_up_rings(kernel: Sweep) -> None:
    rings, strip_warps = rings_of(kernel), 4 * kernel.strips
    rings.inputs.set_up(1, 1, 4 + strip_warps)
    rings.scores.set_up(0, 4, strip_warps)
    rings.outputs.set_up(0, strip_warps, 1)
    rings.gates.set_up(1, 0, 1)
    rings.pieces.set_up(0, 1, 1 + kernel.decay_warps + int(kernel.gated) + 4 + strip_warps)


@device
def stage_at(kernel: Sweep, slot: int, strip: int) -> Stage:
    B = Tile(shared_memory() + kernel.stages_offset + slot * kernel.stage_bytes, kernel.input_order)
    C, x = B.block(kernel.state_blocks), B.block(kernel.key_blocks)
    decays = decays_at(x.block(kernel.strips).address + strip * DECAYS_BYTES)
    return Stage(B, C, x.block(strip), decays, tile_decay_at(decays, kernel.reverse))


@device
def scores_at(kernel: Sweep, slot: int, strip: int) -> Scores:
    index = slot * kernel.strips + strip
    tile = Tile(shared_memory() + index * BLOCK_BYTES, kernel.score_order)
    return Scores(tile, shared_memory() + kernel.diagonals_offset + index * 4 * TILE)


@device
def output_at(kernel: Sweep, slot: int, strip: int) -> Tile:
    return Tile(shared_memory() + kernel.outputs_offset, kernel.output_order).block(slot * kernel.strips + strip)


@device
def is_saved(kernel: Sweep, spans: Spans, piece: Piece, tile: int) -> bool:
    """Whether the state that enters this tile is kept for the backward."""
    if not kernel.saves_states:
        return False
    tiles_before = ceil_div(piece.stop - piece.start, TILE) - tile if kernel.reverse else tile
    at_edge = spans.has_final if kernel.reverse else spans.has_initial
    return (spans.length != 0) & (tiles_before % (SPAN // TILE) == 0 if tile else at_edge != 0)


@device
def saved_slot(kernel: Sweep, spans: Spans, piece: Piece, tile: int) -> int:
    token, count = piece.tokens(tile, kernel.reverse)
    edge = token + count if kernel.reverse else token
    return boundary_slot(spans, piece.sequence, piece.batch, piece.start, piece.stop, edge)


@device
def gate_at(kernel: Sweep, slot: int, strip: int) -> Tile:
    return Tile(output_at(kernel, slot, strip).address, kernel.input_order)


@device
def _queue_at(kernel: Sweep, slot: int) -> int:
    return shared_memory() + kernel.control_offset + QUEUE_OFFSET + slot * PIECE_BYTES


@device
def piece_count_at(kernel: Sweep) -> int:
    return _queue_at(kernel, PIECE_SLOTS)


@device
def post_piece(kernel: Sweep, turn: int, piece: Piece) -> None:
    ring = rings_of(kernel).pieces
    address = _queue_at(kernel, ring.wait_until_empty(turn))
    if elected():
        set_shared_quad(address, (piece.lane, piece.batch, piece.start, piece.stop))
        set_shared_quad(address + 16, (piece.first_tile, piece.first_output_tile, piece.end_tile, piece.sequence))
        set_shared_quad(address + 32, (piece.source_row, piece.source_slot, piece.sink_row, piece.sink_slot))
    ring.publish(turn)


@device
def take_piece(kernel: Sweep, turn: int) -> Piece:
    ring = rings_of(kernel).pieces
    address = _queue_at(kernel, ring.wait_until_full(turn))
    lane, batch, start, stop = shared_quad(address)
    first, first_output, end, sequence = shared_quad(address + 16)
    source_row, source_slot, sink_row, sink_slot = shared_quad(address + 32)
    ring.release(turn)
    return Piece(
        uniform(lane), batch, start, stop, uniform(first), uniform(first_output), uniform(end), sequence,
        source_row, source_slot, sink_row, sink_slot,
    )  # fmt: skip
