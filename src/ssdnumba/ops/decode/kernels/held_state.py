"""64 x 128 values of a state in the registers of four warps, and the tensor cores' two products with it.

A thread holds two rows, in vectors that lie `4 width` columns apart. The products take the columns in that order.
They are in TF32, with an operand in two parts wherever one would not be exact.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import F32, Count, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import bits_of, float_from_bits, pack
from ssdnumba.dsl.ptx.memory import (
    FloatPair,
    FloatQuad,
    Quad,
    global_float_quad_if,
    set_global_float_quad_if,
    shared_quad,
    shared_word,
)
from ssdnumba.dsl.ptx.mma import mma_tf32
from ssdnumba.dsl.ptx.registers import Floats, floats
from ssdnumba.dsl.tiles.elements import load_element, store_element, unpack
from ssdnumba.dsl.tiles.fragments import at_rows, fragment_row
from ssdnumba.dsl.tiles.padded import tf32_rest
from ssdnumba.dsl.tiles.quads import bits_of_quad, quad_of, set_quad
from ssdnumba.dsl.tiles.tensor import Matrix
from ssdnumba.ops.decode.kernels.config import CHANNELS_PITCH, PASS_COLUMNS, BufferedStep
from ssdnumba.ops.decode.spec import CAPACITY

WEIGHTED_VALUES = Count(CAPACITY // 2)


@device
def _column_of(kernel: BufferedStep, vector: int) -> int:
    return (4 * vector + (cuda.threadIdx.x & 3)) * kernel.width


@device
def fetch_state(raw: Floats, kernel: BufferedStep, state: Matrix) -> None:
    """Its bits. Quad `2 v + i` is vector v of row i."""
    for i in unrolled(2):
        row = fragment_row() + 8 * i
        start, columns = state.at(row, _column_of(kernel, 0)), state.columns if row < state.rows else 0
        for vector in unrolled(len(raw) // 8):
            column = _column_of(kernel, vector)
            if kernel.vectors:
                set_quad(raw, 2 * vector + i, global_float_quad_if(column < columns, start + 64 * vector))
            else:
                for e in unrolled(4):
                    address = start + (16 * vector + e) * state.column_stride
                    raw[8 * vector + 4 * i + e] = load_element(address, state.dtype, column + e < columns)


@device
def store_state(state: Matrix, kernel: BufferedStep, raw: Floats) -> None:
    for i in unrolled(2):
        row = fragment_row() + 8 * i
        start, columns = state.at(row, _column_of(kernel, 0)), state.columns if row < state.rows else 0
        for vector in unrolled(len(raw) // 8):
            column = _column_of(kernel, vector)
            if kernel.vectors:
                set_global_float_quad_if(column < columns, start + 64 * vector, quad_of(raw, 2 * vector + i))
            else:
                for e in unrolled(4):
                    address = start + (16 * vector + e) * state.column_stride
                    store_element(address, state.dtype, column + e < columns, raw[8 * vector + 4 * i + e])


@device
def _pair(raw: Floats, kernel: BufferedStep, vector: int, i: int, pair: int) -> FloatPair:
    at = 8 * vector + 4 * i
    if kernel.packs_state:
        return unpack(kernel.state, bits_of(raw[at + pair]))
    return raw[at + 2 * pair], raw[at + 2 * pair + 1]


@device
def _set_pair(raw: Floats, kernel: BufferedStep, vector: int, i: int, pair: int, low: float, high: float) -> None:
    """Rounded as the state is stored, which is what later steps will read."""
    at = 8 * vector + 4 * i
    if kernel.packs_state:
        raw[at + pair] = float_from_bits(pack(kernel.state, low, high))
    elif kernel.state.code == F32.code:
        raw[at + 2 * pair], raw[at + 2 * pair + 1] = low, high
    else:
        raw[at + 2 * pair], raw[at + 2 * pair + 1] = unpack(kernel.state, pack(kernel.state, low, high))


@device
def _add_product(total: FloatQuad, a: Quad, b: tuple[int, int], splits_a: bool, splits_b: bool) -> FloatQuad:
    if splits_a:
        total = mma_tf32((tf32_rest(a[0]), tf32_rest(a[1]), tf32_rest(a[2]), tf32_rest(a[3])), b, total)
    if splits_b:
        total = mma_tf32(a, (tf32_rest(b[0]), tf32_rest(b[1])), total)
    return mma_tf32(a, b, total)


@device
def add_state_times_C(
    total: FloatQuad, kernel: BufferedStep, raw: Floats, C: int, tokens: int, is_wide: bool
) -> FloatQuad:
    """As (channel, token). `C` is the first token's shared row, and `is_wide` says that it came from float32."""
    start = C + min(cuda.laneid >> 2, tokens - 1) * kernel.pitch + 4 * _column_of(kernel, 0)
    other = 0.0, 0.0, 0.0, 0.0  # two sums, so that each product need not wait for the last
    for quad in unrolled(PASS_COLUMNS // 16):
        vector, first = (quad >> 1, 2 * (quad & 1)) if kernel.packs_state else (quad, 0)
        c = shared_quad(start + 16 * kernel.width * vector + 8 * first)
        for k in unrolled(2):
            upper, lower = _pair(raw, kernel, vector, 0, first + k), _pair(raw, kernel, vector, 1, first + k)
            a, b = bits_of_quad((upper[0], lower[0], upper[1], lower[1])), (c[2], c[3]) if k else (c[0], c[1])
            total, other = other, _add_product(total, a, b, kernel.state.code == F32.code, is_wide)
    return total[0] + other[0], total[1] + other[1], total[2] + other[2], total[3] + other[3]


@device
def fold(raw: Floats, kernel: BufferedStep, decay: float, weight: float, x: int, B: int) -> None:
    """S = S decay + (x weights) B, over the shared rows of the buffer's slots. Lane s has slot s's weight."""
    weighted, slot, place = floats(WEIGHTED_VALUES), cuda.laneid & 3, cuda.laneid >> 2
    for k in unrolled(CAPACITY // 4):
        factor = cuda.shfl_sync(ALL_LANES, weight, slot + 4 * k)
        upper, lower = at_rows(x + (slot + 4 * k) * CHANNELS_PITCH)
        weighted[2 * k], weighted[2 * k + 1] = upper * factor, lower * factor
    start = B + slot * kernel.pitch + 4 * ((place >> 1) * kernel.width + (place & 1))
    for vector in unrolled(len(raw) // 8):
        for pair in unrolled(kernel.width // 2):
            added, address = (0.0, 0.0, 0.0, 0.0), start + 16 * kernel.width * vector + 8 * pair
            for k in unrolled(2):
                b = shared_word(address + 8 * k * kernel.pitch), shared_word(address + (8 * k + 4) * kernel.pitch)
                added = _add_product(added, bits_of_quad(quad_of(weighted, k)), b, True, kernel.stored.code == F32.code)
            for i in unrolled(2):
                (low, high), more = (
                    _pair(raw, kernel, vector, i, pair),
                    (added[2], added[3]) if i else (added[0], added[1]),
                )
                _set_pair(raw, kernel, vector, i, pair, cuda.fma(low, decay, more[0]), cuda.fma(high, decay, more[1]))
