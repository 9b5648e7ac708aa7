"""The sweep's second warpgroup: how much each token of a tile gives to each later one."""

from ssdnumba.kernels.hopper.buffers import rings_of, scores_at, stage_at, take_piece
from ssdnumba.kernels.hopper.config import Sweep, SweepArguments
from ssdnumba.ptx.arithmetic import exp2, fma, opaque, pack
from ssdnumba.ptx.barriers import fence_for_async_readers
from ssdnumba.ptx.registers import Floats, Words, floats, words
from ssdnumba.runtime.language import device
from ssdnumba.tiles.decay import Decays
from ssdnumba.tiles.fragments import at_columns, at_rows, diagonal_of, fragment_column, fragment_row, store_diagonal
from ssdnumba.tiles.elements import load_or_zero
from ssdnumba.kernels.sequences import strip_at
from ssdnumba.tiles.products import ALL, finish, start_shared_product
from ssdnumba.tiles.sizes import TILE, TILE_PAIRS, TILE_VALUES
from ssdnumba.tiles.swizzled import store_fragment


@device
def make_scores(kernel: Sweep, args: SweepArguments, pieces: int) -> None:
    """scores[i, j] = (C_i . B_j) 2**(s_i - s_j) dt_j for j <= i. The strips share the product."""
    products, scores = floats(TILE_VALUES), words(TILE_PAIRS)
    rings = rings_of(kernel)
    turn, output_turn = 0, 0
    for index in range(pieces):
        piece = take_piece(kernel, index)
        skips = _skip_of(args, piece.lane * kernel.strips), _skip_of(args, (piece.lane + 1) * kernel.strips - 1)
        for tile in range(piece.first_tile, piece.end_tile):
            slot = rings.inputs.wait_until_full(turn)
            if tile >= piece.first_output_tile:
                stage = stage_at(kernel, slot, 0)
                start_shared_product(products, stage.C, stage.B.transposed(), kernel.dstate, False)
                finish(products, ALL)
                own, score_slot = diagonal_of(products), rings.scores.wait_until_empty(output_turn)
                for strip in range(0 if kernel.exp & 2 else kernel.strips):
                    decays, target = stage_at(kernel, slot, strip).decays, scores_at(kernel, score_slot, strip)
                    _decay_and_mask(scores, kernel, products, decays)
                    steps, skip = at_rows(decays.step), skips[1] if strip else skips[0]
                    store_fragment(target.others, scores)
                    store_diagonal(target.diagonal, fma(own[0], steps[0], skip), fma(own[1], steps[1], skip))
                fence_for_async_readers()
                rings.scores.publish(output_turn)
                output_turn += 1
            rings.inputs.release(turn)
            turn += 1


@device
def _skip_of(args: SweepArguments, strip: int) -> float:
    """D, unless it is per channel."""
    return load_or_zero(args.D, strip_at(args.heads, strip).head, 0, args.D.strides[1] == 0)


@device
def _decay_and_mask(scores: Words, kernel: Sweep, products: Floats, decays: Decays) -> None:
    row_sums = at_rows(decays.log_decay)
    below_diagonal = opaque(fragment_row() - fragment_column())  # or the comparisons are kept in registers
    for j in range(TILE // 8):
        sums, steps = at_columns(decays.log_decay, j), at_columns(decays.step, j)
        for i in range(2):
            left = products[4 * j + 2 * i] * steps[0] * exp2(row_sums[i] - sums[0])
            right = products[4 * j + 2 * i + 1] * steps[1] * exp2(row_sums[i] - sums[1])
            ahead = 8 * (j - i)
            scores[2 * j + i] = pack(
                kernel.element, left if ahead < below_diagonal else 0.0, right if ahead + 1 < below_diagonal else 0.0
            )
