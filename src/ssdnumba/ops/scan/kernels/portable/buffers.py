"""The portable kernels' shared memory: padded tiles, and a chunk's decays to float32's full accuracy."""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Double, device, to_double, to_single, unrolled
from ssdnumba.dsl.ptx.arithmetic import exp, exp2
from ssdnumba.dsl.ptx.memory import FloatPair, set_shared_float_pair, shared_float_pair, shared_memory
from ssdnumba.dsl.ptx.registers import Floats, Words, doubles, floats
from ssdnumba.dsl.tiles.activations import LOG2E
from ssdnumba.dsl.tiles.fragments import at_columns, at_rows, fragment_column, fragment_row, scale_rows
from ssdnumba.dsl.tiles.padded import PaddedTile
from ssdnumba.dsl.tiles.sizes import TILE, WARP
from ssdnumba.dsl.tiles.tensor import DtParams
from ssdnumba.ops.scan.kernels.arguments import DECAYS_BYTES
from ssdnumba.ops.scan.kernels.decay import (
    LANE_TOKENS,
    Decays,
    HeadParams,
    decays_at,
    deferred_log,
    fill_log_decays,
    store_decays,
    store_vector,
    sum_logs,
)
from ssdnumba.ops.scan.kernels.portable.config import Portable


class PreciseDecays(NamedTuple):
    vectors: Decays
    log_decay_error: int  # what rounding s to float32 lost; under strong decay a difference of sums needs it
    diagonal: int  # of the scores, which stays float32 as in the Hopper chunk scan
    to_end: int  # 2**(s_last - s)
    chunk_decay: int  # 2**s_last as a sum of two floats, or its rounding piles up over a long sequence

    @device
    def across_chunk(self) -> FloatPair:
        return shared_float_pair(self.chunk_decay)


@device
def tile_at(kernel: Portable, index: int) -> PaddedTile:
    return PaddedTile(shared_memory() + index * TILE * kernel.pitch, kernel.pitch, kernel.order)


@device
def precise_decays(kernel: Portable) -> PreciseDecays:
    address = shared_memory() + kernel.vectors_offset
    rest = address + DECAYS_BYTES
    return PreciseDecays(decays_at(address), rest, rest + 4 * TILE, rest + 8 * TILE, rest + 12 * TILE)


@device
def _split(value: Double) -> FloatPair:
    rounded = to_single(value)
    return rounded, to_single(value - to_double(rounded))


@device
def fill_decays(kernel: Portable, raw: Words, dt_params: DtParams, head: HeadParams, count: int, reverse: bool) -> None:
    """From what `fetch_dt` gave. The first warp does it, and a barrier must follow."""
    if cuda.threadIdx.x >= WARP:
        return
    dt, sums, to_end, vector = floats(LANE_TOKENS), doubles(LANE_TOKENS), floats(LANE_TOKENS), floats(LANE_TOKENS)
    fill_log_decays(dt, sums, raw, dt_params, head, count)
    decays, total = precise_decays(kernel), sum_logs(sums, to_end, in_two_parts=False)
    deferred = deferred_log(sums) if kernel.carries_float16_gradient else 0.0
    if cuda.threadIdx.x < WARP // 2:
        store_decays(decays.vectors, dt, sums, to_end, deferred, reverse)
        for i in range(len(vector)):
            vector[i] = _split(sums[i])[1]
        store_vector(decays.log_decay_error, vector)
        for i in range(len(vector)):
            vector[i] = exp2(to_end[i])
        store_vector(decays.to_end, vector)
    if cuda.threadIdx.x == 0:
        set_shared_float_pair(decays.chunk_decay, _split(exp((total - deferred) / LOG2E)))


@device
def decay_and_mask(values: Floats, decays: PreciseDecays, reverse: bool, diagonal: bool) -> None:
    """values[i, j] *= 2**(s_i - s_j) below the diagonal, and 0 above. In reverse it is the transpose of that."""
    sums, errors, sign = at_rows(decays.vectors.log_decay), at_rows(decays.log_decay_error), -1 if reverse else 1
    for j in unrolled(TILE // 8):
        column_sums, column_errors = at_columns(decays.vectors.log_decay, j), at_columns(decays.log_decay_error, j)
        for i in range(2):
            for e in range(2):
                log = (sums[i] - column_sums[e]) + (errors[i] - column_errors[e])
                distance = sign * (fragment_row() + 8 * i - fragment_column() - 8 * j - e)
                at = 4 * j + 2 * i + e
                values[at] = cuda.selp(distance >= int(not diagonal), values[at] * exp2(sign * log), 0.0)


@device
def weigh_by_dt(values: Floats, decays: PreciseDecays, reverse: bool) -> None:
    """By the earlier token's dt: the column's, or in reverse the row's."""
    if reverse:
        scale_rows(values, at_rows(decays.vectors.dt))
        return
    for j in unrolled(TILE // 8):
        left, right = at_columns(decays.vectors.dt, j)
        for i in range(2):
            values[4 * j + 2 * i] *= left
            values[4 * j + 2 * i + 1] *= right
