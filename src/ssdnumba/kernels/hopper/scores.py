"""The sweep's second warpgroup: how much each token of a tile gives to each later one.

scores[j, i] = dt_j (B_j . C_i) 2**(s_i - s_j) for j <= i. With the input token j as the row, only
s_i is a vector along the columns, and such vectors are what costs shared-memory bandwidth.
In reverse the outputs are the earlier tokens, and dt is theirs.
"""

from ssdnumba.kernels.hopper.buffers import Scores, plain_end, rings_of, scores_at, stage_at, take_piece
from ssdnumba.kernels.hopper.config import SCORE_SLOTS, Sweep, SweepArguments
from ssdnumba.kernels.sequences import strip_at
from ssdnumba.ptx.arithmetic import exp2, fma, opaque, pack, select
from ssdnumba.ptx.barriers import fence_for_async_readers
from ssdnumba.ptx.memory import FloatPair
from ssdnumba.ptx.registers import Floats, floats, words
from ssdnumba.runtime.language import device, unrolled
from ssdnumba.tiles.decay import Decays
from ssdnumba.tiles.elements import load_or_zero, pack_part
from ssdnumba.tiles.fragments import (
    at_columns,
    at_rows,
    diagonal_of,
    fragment_column,
    fragment_row,
    own_diagonal,
    store_diagonal,
)
from ssdnumba.tiles.products import finish, start_shared_product
from ssdnumba.tiles.quads import QUAD, quad_of
from ssdnumba.tiles.sizes import TILE_PAIRS, TILE_VALUES
from ssdnumba.tiles.swizzled import Tile, store_square


@device
def make_scores(kernel: Sweep, args: SweepArguments, warp: int, pieces: int) -> None:
    inputs = rings_of(kernel).inputs
    if kernel.makes_output:
        _clear_scores(kernel)
    turn, score_turn = 0, 0
    for index in range(pieces):
        piece = take_piece(kernel, index)
        skips = _skip_of(args, piece.lane * kernel.strips), _skip_of(args, (piece.lane + 1) * kernel.strips - 1)
        end = plain_end(kernel, args, piece)
        for tile in range(piece.first_tile, end):
            slot = inputs.wait_until_full(turn)
            if kernel.makes_output and tile >= piece.first_output_tile:
                _score_tile(kernel, slot, score_turn, skips, warp)
                score_turn += 1
            inputs.release(turn)
            turn += 1
        for tile in range(end, piece.end_tile):
            slot = inputs.wait_until_full(turn)
            if tile >= piece.first_output_tile:
                _score_refined_tile(kernel, slot, score_turn, skips)
                score_turn += 2
            inputs.release(turn)
            turn += 1


@device
def _score_tile(kernel: Sweep, slot: int, turn: int, skips: FloatPair, warp: int) -> None:
    """The strips share the product of B and C."""
    products, ring, stage = floats(TILE_VALUES), rings_of(kernel).scores, stage_at(kernel, slot, 0)
    start_shared_product(products, stage.B, stage.C.transposed(), kernel.dstate, False)
    score_slot = ring.wait_until_empty(turn)
    finish(products)
    for constant_warp in unrolled(4):  # each warp gets code for its own part of the triangle
        if constant_warp == warp:
            for strip in unrolled(kernel.strips):
                target, decays = scores_at(kernel, score_slot, strip), stage_at(kernel, slot, strip).decays
                _decay_and_mask(target, kernel, products, decays, skips[1] if strip else skips[0], constant_warp)
    fence_for_async_readers()
    ring.publish(turn)


@device
def _score_refined_tile(kernel: Sweep, slot: int, turn: int, skips: FloatPair) -> None:
    """The scores for this turn, and their remainders for the next. It is rare, so all warps share one plain copy."""
    products, ring, stage = floats(TILE_VALUES), rings_of(kernel).scores, stage_at(kernel, slot, 0)
    start_shared_product(products, stage.B, stage.C.transposed(), kernel.dstate, False)
    slots = ring.wait_until_empty(turn), ring.wait_until_empty(turn + 1)
    finish(products)
    for strip in range(kernel.strips):
        target, decays = scores_at(kernel, slots[0], strip), stage_at(kernel, slot, strip).decays
        for square in unrolled(4):
            _split_square(target.others, scores_at(kernel, slots[1], strip).others, kernel, products, decays, square)
        _store_own_share(target, own_diagonal(products), at_rows(decays.step), skips[1] if strip else skips[0])
    fence_for_async_readers()
    ring.publish(turn)
    ring.publish(turn + 1)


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
def _decay_and_mask(target: Scores, kernel: Sweep, products: Floats, decays: Decays, skip: float, warp: int) -> None:
    pairs, row_sums, steps = words(TILE_PAIRS), at_rows(decays.log_decay), at_rows(decays.step)
    later = -1 if kernel.reverse else 1  # the direction of the outputs, along the columns
    gap = later * (fragment_column() - (fragment_row() & 7))
    for j in unrolled(8):
        if later * ((j >> 1) - warp) >= 0:
            sums = at_columns(decays.log_decay, j)
            output_steps = at_columns(decays.step, j) if kernel.reverse else steps
            for i in range(2):
                weights = output_steps if kernel.reverse else (steps[i], steps[i])
                left, right = _decayed(products, 2 * j + i, weights, sums, row_sums[i], later)
                if j == 2 * warp + i:
                    left, right = _masked(left, right, gap, later)
                pairs[2 * j + i] = pack(kernel.element, left, right) if later * (j - 2 * warp - i) >= 0 else 0
    for square in unrolled(4):
        if later * (square - warp) >= 0:
            store_square(target.others, square, quad_of(pairs, square))
    _store_own_share(target, diagonal_of(products, warp), steps, skip)


@device
def _split_square(scores: Tile, remainders: Tile, kernel: Sweep, products: Floats, decays: Decays, square: int) -> None:
    rounded, lost, row_sums, steps = words(QUAD), words(QUAD), at_rows(decays.log_decay), at_rows(decays.step)
    for pair in unrolled(len(rounded)):
        j, i = 2 * square + (pair >> 1), pair & 1
        gap = opaque(fragment_column()) - fragment_row() + 8 * (j - i)  # hoisted, the masks would spill
        decayed = _decayed(products, 2 * j + i, (steps[i], steps[i]), at_columns(decays.log_decay, j), row_sums[i], 1)
        left, right = _masked(decayed[0], decayed[1], gap, 1)
        rounded[pair], lost[pair] = pack(kernel.element, left, right), pack_part(kernel.element, left, right, True)
    store_square(scores, square, quad_of(rounded, 0))
    store_square(remainders, square, quad_of(lost, 0))


@device
def _decayed(products: Floats, pair: int, steps: FloatPair, sums: FloatPair, row_sum: float, later: int) -> FloatPair:
    left = products[2 * pair] * steps[0] * exp2(later * (sums[0] - row_sum))
    return left, products[2 * pair + 1] * steps[1] * exp2(later * (sums[1] - row_sum))


@device
def _masked(left: float, right: float, gap: int, later: int) -> FloatPair:
    """Only outputs past the input keep their score. The left one is `gap` tokens past it."""
    return select(gap > 0, left, 0.0), select(gap + later > 0, right, 0.0)


@device
def _store_own_share(target: Scores, products: FloatPair, steps: FloatPair, skip: float) -> None:
    store_diagonal(target.diagonal, fma(products[0], steps[0], skip), fma(products[1], steps[1], skip))
