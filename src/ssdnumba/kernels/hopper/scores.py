"""The sweep's second warpgroup: how much each token of a tile gives to each later one.

scores[j, i] = dt_j (B_j . C_i) 2**(s_i - s_j) for j <= i. With the input token j as the row, only
s_i is a vector along the columns, and such vectors are what costs shared-memory bandwidth.
In reverse the outputs are the earlier tokens, and dt is theirs.
"""

from ssdnumba.kernels.hopper.buffers import Scores, rings_of, scores_at, stage_at, take_piece
from ssdnumba.kernels.hopper.config import SCORE_SLOTS, Sweep, SweepArguments
from ssdnumba.kernels.sequences import strip_at
from ssdnumba.ptx.arithmetic import exp2, fma, pack, select
from ssdnumba.ptx.barriers import fence_for_async_readers
from ssdnumba.ptx.memory import FloatPair
from ssdnumba.ptx.registers import Floats, floats, words
from ssdnumba.runtime.language import device, unrolled
from ssdnumba.tiles.decay import Decays
from ssdnumba.tiles.elements import load_or_zero
from ssdnumba.tiles.fragments import (
    at_columns,
    at_rows,
    diagonal_of,
    fragment_column,
    fragment_row,
    store_diagonal,
)
from ssdnumba.tiles.products import finish, start_shared_product
from ssdnumba.tiles.quads import quad_of
from ssdnumba.tiles.sizes import TILE_PAIRS, TILE_VALUES
from ssdnumba.tiles.swizzled import store_square


@device
def make_scores(kernel: Sweep, args: SweepArguments, warp: int, pieces: int) -> None:
    inputs = rings_of(kernel).inputs
    if kernel.makes_output:
        _clear_scores(kernel)
    turn, score_turn = 0, 0
    for index in range(pieces):
        piece = take_piece(kernel, index)
        skips = _skip_of(args, piece.lane * kernel.strips), _skip_of(args, (piece.lane + 1) * kernel.strips - 1)
        for tile in range(piece.first_tile, piece.end_tile):
            slot = inputs.wait_until_full(turn)
            if kernel.makes_output and tile >= piece.first_output_tile:
                _score_tile(kernel, slot, score_turn, skips, warp)
                score_turn += 1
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
                left = products[4 * j + 2 * i] * weights[0] * exp2(later * (sums[0] - row_sums[i]))
                right = products[4 * j + 2 * i + 1] * weights[1] * exp2(later * (sums[1] - row_sums[i]))
                if j == 2 * warp + i:  # only outputs past the input keep their score
                    left, right = select(gap > 0, left, 0.0), select(gap + later > 0, right, 0.0)
                pairs[2 * j + i] = pack(kernel.element, left, right) if later * (j - 2 * warp - i) >= 0 else 0
    for square in unrolled(4):
        if later * (square - warp) >= 0:
            store_square(target.others, square, quad_of(pairs, square))
    own = diagonal_of(products, warp)
    store_diagonal(target.diagonal, fma(own[0], steps[0], skip), fma(own[1], steps[1], skip))
