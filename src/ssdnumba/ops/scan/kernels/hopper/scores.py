"""The chunk scan's second warpgroup: how much each token of a chunk gives to each later one.

scores[j, i] = dt_j (B_j . C_i) 2**(s_i - s_j) for j <= i. With the input token j as the row, only
s_i is a vector along the columns, and such vectors are what costs shared-memory bandwidth.
In reverse the outputs are the earlier tokens, and dt is theirs.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.arithmetic import exp2, pack
from ssdnumba.dsl.ptx.barriers import fence_for_async_readers
from ssdnumba.dsl.ptx.memory import FloatPair
from ssdnumba.dsl.ptx.registers import Floats, counter, floats, words
from ssdnumba.dsl.tiles.elements import load_or_zero
from ssdnumba.dsl.tiles.fragments import (
    at_columns,
    at_rows,
    diagonal_of,
    fragment_column,
    fragment_row,
    store_diagonal,
)
from ssdnumba.dsl.tiles.pipeline import PipelineState
from ssdnumba.dsl.tiles.products import finish, start_shared_product
from ssdnumba.dsl.tiles.quads import quad_of
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE_PAIRS, TILE_VALUES
from ssdnumba.dsl.tiles.swizzled import store_square
from ssdnumba.ops.scan.kernels.decay import Decays
from ssdnumba.ops.scan.kernels.heads import head_tile_at
from ssdnumba.ops.scan.kernels.hopper.buffers import Scores, inputs_at, pipelines_of, scores_at, take_work_tile
from ssdnumba.ops.scan.kernels.hopper.config import SCORE_STAGES, ChunkScan, ChunkScanArguments


@device
def make_scores(kernel: ChunkScan, args: ChunkScanArguments, warp: int, work_tiles: int) -> None:
    pipelines = pipelines_of(kernel)
    inputs, scores = PipelineState(pipelines.inputs, counter()), PipelineState(pipelines.scores, counter())
    if kernel.makes_output:
        _clear_scores(kernel)
    for index in range(work_tiles):
        work = take_work_tile(kernel, index)
        skips = (
            _skip_of(args, work.bundle * kernel.head_tiles),
            _skip_of(args, (work.bundle + 1) * kernel.head_tiles - 1),
        )
        for chunk in range(work.first_chunk, work.end_chunk):
            stage = inputs.wait()
            if kernel.makes_output and chunk >= work.first_output_chunk:
                _score_chunk(kernel, stage, scores, skips, warp)
            inputs.release()


@device
def _score_chunk(kernel: ChunkScan, stage: int, scores: PipelineState, skips: FloatPair, warp: int) -> None:
    """The head tiles share the product of B and C."""
    products, inputs = floats(TILE_VALUES), inputs_at(kernel, stage, 0)
    start_shared_product(products, inputs.B, inputs.C.transposed(), kernel.dstate, accumulate=False)
    score_stage = scores.acquire()
    finish(products)
    for constant_warp in unrolled(4):  # each warp gets code for its own part of the triangle
        if constant_warp == warp:
            for head_tile in unrolled(kernel.head_tiles):
                target, decays = scores_at(kernel, score_stage, head_tile), inputs_at(kernel, stage, head_tile).decays
                _decay_and_mask(target, kernel, products, decays, skips[1] if head_tile else skips[0], constant_warp)
    fence_for_async_readers()
    scores.commit()


@device
def _clear_scores(kernel: ChunkScan) -> None:
    """The squares on the empty side of the diagonal are never written again."""
    for index in range(SCORE_STAGES * kernel.head_tiles):
        for square in range(4):
            store_square(scores_at(kernel, 0, 0).others.tile(index), square, (0, 0, 0, 0))


@device
def _skip_of(args: ChunkScanArguments, head_tile: int) -> float:
    """D, unless it is per channel."""
    return load_or_zero(args.D, head_tile_at(args.heads, head_tile).head, 0, args.D.strides[1] == 0)


@device
def _decay_and_mask(
    target: Scores, kernel: ChunkScan, products: Floats, decays: Decays, skip: float, warp: int
) -> None:
    pairs, row_sums, dt = words(TILE_PAIRS), at_rows(decays.log_decay), at_rows(decays.dt)
    later = -1 if kernel.reverse else 1  # the direction of the outputs, along the columns
    gap = later * (fragment_column() - (fragment_row() & 7))
    for j in unrolled(CHUNK // 8):
        if later * ((j >> 1) - warp) >= 0:
            sums = at_columns(decays.log_decay, j)
            output_dt = at_columns(decays.dt, j) if kernel.reverse else dt
            for i in range(2):
                weights = output_dt if kernel.reverse else (dt[i], dt[i])
                left = products[4 * j + 2 * i] * weights[0] * exp2(later * (sums[0] - row_sums[i]))
                right = products[4 * j + 2 * i + 1] * weights[1] * exp2(later * (sums[1] - row_sums[i]))
                if j == 2 * warp + i:  # only outputs past the input keep their score
                    left, right = cuda.selp(gap > 0, left, 0.0), cuda.selp(gap + later > 0, right, 0.0)
                pairs[2 * j + i] = pack(kernel.element, left, right) if later * (j - 2 * warp - i) >= 0 else 0
    for square in unrolled(4):
        if later * (square - warp) >= 0:
            store_square(target.others, square, quad_of(pairs, square))
    own = diagonal_of(products, warp)
    store_diagonal(target.diagonal, cuda.fma(own[0], dt[0], skip), cuda.fma(own[1], dt[1], skip))
