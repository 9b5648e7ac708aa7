"""The chunk scan's second warpgroup: how much each token of a chunk gives to each later one.

scores[j, i] = dt_j (B_j . C_i) 2**(s_i - s_j) for j <= i. With the input token j as the row, only
s_i is a vector along the columns, and such vectors are what costs shared-memory bandwidth.
In reverse the outputs are the earlier tokens, and dt is theirs.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.arithmetic import exp2, pack
from ssdnumba.dsl.ptx.barriers import fence_for_async_readers
from ssdnumba.dsl.ptx.registers import Floats, counter, floats, words
from ssdnumba.dsl.ptx.threads import uniform
from ssdnumba.dsl.tiles.elements import load_or_zero
from ssdnumba.dsl.tiles.fragments import (
    at_columns,
    at_rows,
    diagonal_of,
    fragment_column,
    fragment_row,
    store_diagonal,
)
from ssdnumba.dsl.tiles.phases import OWN_DT
from ssdnumba.dsl.tiles.pipeline import PipelineState
from ssdnumba.dsl.tiles.products import finish, start_shared_product
from ssdnumba.dsl.tiles.quads import quad_of
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE_PAIRS, TILE_VALUES
from ssdnumba.dsl.tiles.swizzled import store_square
from ssdnumba.ops.scan.kernels.hopper.buffers import inputs_at, pipelines_of, record_at, scores_at, take_work_tile
from ssdnumba.ops.scan.kernels.hopper.config import SCORE_STAGES, ChunkScan, ChunkScanArguments
from ssdnumba.ops.scan.kernels.hopper.producers import load_gates
from ssdnumba.ops.scan.kernels.hopper.triangles import store_triangle_square

WARP_ROWS, NO_WARP = CHUNK // 4, -1


@device
def make_scores(kernel: ChunkScan, args: ChunkScanArguments, warp: int, work_tiles: int) -> None:
    pipelines = pipelines_of(kernel)
    inputs, scores = PipelineState(pipelines.inputs, counter()), PipelineState(pipelines.scores, counter())
    outputs, gates = PipelineState(pipelines.outputs, counter()), PipelineState(pipelines.gates, counter())
    if kernel.makes_output and not kernel.mixes_heads:
        _clear_scores(kernel)
    for index in range(work_tiles):
        work, (head_tiles, heads) = take_work_tile(kernel, index)
        head_count = uniform(heads.total) if kernel.heads > 1 else 1
        skips = load_or_zero(args.D, heads.head(cuda.laneid), 0, args.D.strides[1] == 0)  # unless D is per channel
        for chunk in range(work.first_chunk, work.end_chunk):
            stage, has_output = inputs.wait(), kernel.makes_output and chunk >= work.first_output_chunk
            if has_output:
                # Rows past the last token reach only outputs that are dropped. Without their code, a run
                # of tiny sequences nearly fits the instruction cache.
                has_tokens = kernel.reverse or work.start + chunk * CHUNK + WARP_ROWS * warp < work.stop
                _score_chunk(kernel, stage, scores, head_count, skips, warp if has_tokens else NO_WARP)
            inputs.release()
            if kernel.gated and has_output and warp == 3:  # its part of the triangle is the smallest
                load_gates(kernel, args, work, head_tiles, chunk, outputs, gates)


@device
def _score_chunk(kernel: ChunkScan, stage: int, scores: PipelineState, heads: int, skips: float, warp: int) -> None:
    """The heads share the product of B and C. Lane i has the D of head i."""
    products, inputs = floats(TILE_VALUES), inputs_at(kernel, stage, 0, 0)
    start_shared_product(products, inputs.B, inputs.C.transposed(), kernel.dstate, accumulate=False)
    score_stage = scores.acquire()
    finish(products)
    for constant_warp in unrolled(4):  # each warp gets code for its own part of the triangle
        if constant_warp == warp:
            # Only the largest part sets the pace. Unrolled, the others would crowd the instruction cache.
            if constant_warp == (3 if kernel.reverse else 0) and not kernel.mixes_heads:
                for head in unrolled(kernel.heads):
                    _score_head(kernel, products, stage, score_stage, head, skips, constant_warp)
            else:
                for head in range(heads):
                    _score_head(kernel, products, stage, score_stage, head, skips, constant_warp)
    fence_for_async_readers()
    scores.commit()


@device
def _clear_scores(kernel: ChunkScan) -> None:
    """The squares on the empty side of the diagonal are never written again."""
    for index in range(SCORE_STAGES * kernel.head_tiles):
        for square in range(4):
            store_square(scores_at(kernel, 0, 0).others.tile(index), square, (0, 0, 0, 0))


@device
def _score_head(
    kernel: ChunkScan, products: Floats, stage: int, score_stage: int, head: int, skips: float, warp: int
) -> None:
    """Decays and masks the products. `warp` must be a constant."""
    target, decays = scores_at(kernel, score_stage, head), inputs_at(kernel, stage, 0, head).decays
    skip = cuda.shfl_sync(ALL_LANES, skips, head)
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
            if kernel.mixes_heads:
                store_triangle_square(target.others, warp, square, quad_of(pairs, square), is_lower=kernel.reverse)
            else:
                store_square(target.others, square, quad_of(pairs, square))
    own, own_dt = diagonal_of(products, warp), at_rows(record_at(kernel, stage) + OWN_DT) if kernel.has_own_dt else dt
    store_diagonal(target.diagonal, cuda.fma(own[0], own_dt[0], skip), cuda.fma(own[1], own_dt[1], skip))
