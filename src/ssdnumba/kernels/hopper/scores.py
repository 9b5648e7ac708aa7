"""The sweep's second warpgroup: how much each token of a tile gives to each later one.

scores[j, i] = dt_j (B_j . C_i) 2**(s_i - s_j) for j <= i. With the input token j as the row, only
s_i is a vector along the columns, and such vectors are what costs shared-memory bandwidth.
In reverse the outputs are the earlier tokens, and dt is theirs.
"""

from typing import NamedTuple

from ssdnumba.kernels.hopper.buffers import Scores, rings_of, scores_at, stage_at, take_piece
from ssdnumba.kernels.hopper.config import SCORE_SLOTS, Sweep, SweepArguments
from ssdnumba.kernels.sequences import strip_at
from ssdnumba.ptx.arithmetic import exp2, fma, pack, select
from ssdnumba.ptx.barriers import fence_for_async_readers
from ssdnumba.ptx.memory import FloatPair
from ssdnumba.ptx.registers import Floats, floats, pin, words
from ssdnumba.runtime.language import device, unrolled
from ssdnumba.tiles.decay import Decays
from ssdnumba.tiles.elements import load_or_zero
from ssdnumba.tiles.fragments import at_columns, at_rows, diagonal_of, fragment_column, fragment_row, store_diagonal
from ssdnumba.tiles.products import ALL, finish, start_shared_product
from ssdnumba.tiles.quads import quad_of
from ssdnumba.tiles.sizes import TILE_COLUMNS, TILE_PAIRS, TILE_VALUES
from ssdnumba.tiles.swizzled import store_square


class Rows(NamedTuple):
    """s and dt at a thread's input tokens."""

    sums: FloatPair
    steps: FloatPair


class Columns(NamedTuple):
    """The same at its output tokens."""

    sums: Floats
    steps: Floats


@device
def make_scores(kernel: Sweep, args: SweepArguments, warp: int, pieces: int) -> None:
    rings = rings_of(kernel)
    if kernel.makes_output:
        _clear_scores(kernel)
    turn, output_turn = 0, 0
    for index in range(pieces):
        piece = take_piece(kernel, index)
        skips = _skip_of(args, piece.lane * kernel.strips), _skip_of(args, (piece.lane + 1) * kernel.strips - 1)
        for tile in range(piece.first_tile, piece.end_tile):
            slot = rings.inputs.wait_until_full(turn)
            if kernel.makes_output and tile >= piece.first_output_tile:
                _score_tile(kernel, slot, output_turn, skips, warp)
                fence_for_async_readers()
                rings.scores.publish(output_turn)
                output_turn += 1
            rings.inputs.release(turn)
            turn += 1


@device
def _score_tile(kernel: Sweep, slot: int, turn: int, skips: FloatPair, warp: int) -> None:
    """The strips share the product of B and C. With only one, its factors are made while that product runs."""
    products, factors = floats(TILE_VALUES), floats(TILE_VALUES)
    stage, columns = stage_at(kernel, slot, 0), Columns(floats(TILE_COLUMNS), floats(TILE_COLUMNS))
    if kernel.scores_early:
        rows = _read_rows(stage.decays)
        for j in unrolled(8):
            _read_columns(columns, kernel, stage.decays, j)
    start_shared_product(products, stage.B, stage.C.transposed(), kernel.dstate, False)
    score_slot = rings_of(kernel).scores.wait_until_empty(turn)
    if kernel.scores_early:
        for j in unrolled(8):
            _make_factors(factors, kernel, rows, columns, j)
        pin(factors)
    finish(products, ALL)
    for constant_warp in unrolled(4):  # each warp gets code for its own part of the triangle
        if constant_warp != warp:
            continue
        for strip in unrolled(kernel.strips):
            if not kernel.scores_early:
                decays = stage_at(kernel, slot, strip).decays
                rows = _read_rows(decays)
                for j in unrolled(8):
                    if _is_needed(kernel, j >> 1, constant_warp):
                        _read_columns(columns, kernel, decays, j)
                        _make_factors(factors, kernel, rows, columns, j)
            target = scores_at(kernel, score_slot, strip)
            _mask_and_store(target, kernel, products, factors, constant_warp)
            own, skip = diagonal_of(products, constant_warp), skips[1] if strip else skips[0]
            store_diagonal(target.diagonal, fma(own[0], rows.steps[0], skip), fma(own[1], rows.steps[1], skip))


@device
def _clear_scores(kernel: Sweep) -> None:
    """The squares on the empty side of the diagonal are never written again."""
    for index in range(SCORE_SLOTS * kernel.strips):
        for square in range(4):
            store_square(scores_at(kernel, 0, 0).others.block(index), square, (0, 0, 0, 0))


@device
def _skip_of(args: SweepArguments, strip: int) -> float:
    """D, unless it is per channel."""
    return load_or_zero(args.D, strip_at(args.heads, strip).head, 0, args.D.strides[1] == 0)


@device
def _is_needed(kernel: Sweep, square: int, warp: int) -> bool:
    """Whether these 16 columns hold an output that a token of this warp's rows reaches."""
    return square <= warp if kernel.reverse else square >= warp


@device
def _read_rows(decays: Decays) -> Rows:
    return Rows(at_rows(decays.log_decay), at_rows(decays.step))


@device
def _read_columns(columns: Columns, kernel: Sweep, decays: Decays, j: int) -> None:
    columns.sums[2 * j], columns.sums[2 * j + 1] = at_columns(decays.log_decay, j)
    if kernel.reverse:
        columns.steps[2 * j], columns.steps[2 * j + 1] = at_columns(decays.step, j)


@device
def _make_factors(factors: Floats, kernel: Sweep, rows: Rows, columns: Columns, j: int) -> None:
    for i in range(2):
        for e in range(2):
            log = columns.sums[2 * j + e] - rows.sums[i]
            step = columns.steps[2 * j + e] if kernel.reverse else rows.steps[i]
            factors[4 * j + 2 * i + e] = step * exp2(-log if kernel.reverse else log)


@device
def _mask_and_store(target: Scores, kernel: Sweep, products: Floats, factors: Floats, warp: int) -> None:
    pairs, later = words(TILE_PAIRS), -1 if kernel.reverse else 1  # the direction of the outputs, along the columns
    gap = later * (fragment_column() - (fragment_row() & 7))
    for square in unrolled(4):
        if _is_needed(kernel, square, warp):
            for pair in unrolled(4):
                j, i, at = 2 * square + (pair >> 1), pair & 1, 8 * square + 2 * pair
                left, right = products[at] * factors[at], products[at + 1] * factors[at + 1]
                if j == 2 * warp + i:
                    left, right = select(gap > 0, left, 0.0), select(gap + later > 0, right, 0.0)
                pairs[2 * j + i] = pack(kernel.element, left, right) if later * (j - 2 * warp - i) >= 0 else 0
            store_square(target.others, square, quad_of(pairs, square))
