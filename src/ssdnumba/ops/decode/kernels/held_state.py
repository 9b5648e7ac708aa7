"""64 x 128 values of a state in the registers of four warps, and the tensor cores' two products with it.

A thread holds two rows, in vectors that lie `4 width` columns apart. The products take the columns in that order.
Unless both operands have one 16-bit type they are in TF32, with an operand in two parts wherever one is not exact.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import F32, Count, Element, Pointer, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import bits_of, float_from_bits, pack
from ssdnumba.dsl.ptx.memory import (
    FloatPair,
    FloatQuad,
    Quad,
    global_float_quad_once_if,
    set_global_float_quad_if,
    shared_float,
    shared_float_pair,
    shared_half,
    shared_quad,
    shared_word,
)
from ssdnumba.dsl.ptx.mma import mma_16x8x16, mma_tf32
from ssdnumba.dsl.ptx.registers import Floats, floats
from ssdnumba.dsl.tiles.elements import load_element, store_element, unpack
from ssdnumba.dsl.tiles.fragments import fragment_row
from ssdnumba.dsl.tiles.padded import tf32_rest
from ssdnumba.dsl.tiles.quads import bits_of_quad, quad_of, set_quad
from ssdnumba.dsl.tiles.tensor import Matrix
from ssdnumba.ops.decode.kernels.config import PASS_COLUMNS, BufferedStep
from ssdnumba.ops.decode.spec import CAPACITY

WEIGHTED_VALUES = Count(CAPACITY // 2)


@device
def _column_of(kernel: BufferedStep, vector: int) -> int:
    return (4 * vector + (cuda.threadIdx.x & 3)) * kernel.width


@device
def _row_of(kernel: BufferedStep, state: Matrix, i: int) -> tuple[Pointer, int]:
    """The address of this thread's first vector in its row i, and that row's columns."""
    row = fragment_row() + 8 * i
    return state.at(row, _column_of(kernel, 0)), state.columns if row < state.rows else 0


@device
def fetch_state(raw: Floats, kernel: BufferedStep, state: Matrix) -> None:
    """Its bits. Quad `2 v + i` is vector v of row i."""
    for i in unrolled(2):
        start, columns = _row_of(kernel, state, i)
        for vector in unrolled(len(raw) // 8):
            column = _column_of(kernel, vector)
            if kernel.vectors:
                set_quad(raw, 2 * vector + i, global_float_quad_once_if(column < columns, start + 64 * vector))
            else:
                for e in unrolled(4):
                    address = start + (16 * vector + e) * state.column_stride
                    raw[8 * vector + 4 * i + e] = load_element(address, state.dtype, column + e < columns)


@device
def store_state(state: Matrix, kernel: BufferedStep, raw: Floats) -> None:
    for i in unrolled(2):
        start, columns = _row_of(kernel, state, i)
        for vector in unrolled(len(raw) // 8):
            column = _column_of(kernel, vector)
            if kernel.vectors:
                set_global_float_quad_if(column < columns, start + 64 * vector, quad_of(raw, 2 * vector + i))
            else:
                for e in unrolled(4):
                    address = start + (16 * vector + e) * state.column_stride
                    store_element(address, state.dtype, column + e < columns, raw[8 * vector + 4 * i + e])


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
def shared_value(address: int, element: Element) -> float:
    return shared_float(address) if element.code == F32.code else unpack(element, shared_half(address))[0]


@device
def _word_of(quad: Quad, index: int) -> int:
    return quad[0] if index == 0 else quad[1] if index == 1 else quad[2] if index == 2 else quad[3]


@device
def _pair_of(quad: Quad, element: Element, pair: int) -> FloatPair:
    if element.code == F32.code:
        return float_from_bits(_word_of(quad, 2 * pair)), float_from_bits(_word_of(quad, 2 * pair + 1))
    return unpack(element, _word_of(quad, pair))


@device
def _add_times_C(
    total: FloatQuad, kernel: BufferedStep, upper: Quad, lower: Quad, element: Element, is_exact: bool, C: int
) -> FloatQuad:
    """One vector of each of two rows. `C` is the address of the same columns of this thread's token."""
    if element.code == kernel.C.code and element.code != F32.code:
        c = shared_quad(C)
        total = mma_16x8x16(element, (upper[0], lower[0], upper[1], lower[1]), (c[0], c[1]), total)
        return mma_16x8x16(element, (upper[2], lower[2], upper[3], lower[3]), (c[2], c[3]), total)
    for pair in unrolled(8 // element.size):
        first, second, address = (
            _pair_of(upper, element, pair),
            _pair_of(lower, element, pair),
            C + 2 * pair * kernel.C.size,
        )
        low, high = shared_float_pair(address) if kernel.C.code == F32.code else unpack(kernel.C, shared_word(address))
        a, b = bits_of_quad((first[0], second[0], first[1], second[1])), (bits_of(low), bits_of(high))
        total = _add_product(total, a, b, not is_exact, kernel.C.code == F32.code)
    return total


@device
def _token_of_thread(kernel: BufferedStep, C: int, tokens: int, width: int) -> int:
    return C + min(cuda.laneid >> 2, tokens - 1) * kernel.C_pitch + (cuda.laneid & 3) * width * kernel.C.size


@device
def _joined(first: FloatQuad, second: FloatQuad) -> FloatQuad:
    return first[0] + second[0], first[1] + second[1], first[2] + second[2], first[3] + second[3]


@device
def add_state_times_C(total: FloatQuad, kernel: BufferedStep, raw: Floats, C: int, tokens: int) -> FloatQuad:
    """As (channel, token). `C` is the first token's shared row."""
    start, other = _token_of_thread(kernel, C, tokens, kernel.width), (0.0, 0.0, 0.0, 0.0)
    for vector in unrolled(len(raw) // 8):  # into two sums in turn, so that a product need not wait for the last
        upper, lower = bits_of_quad(quad_of(raw, 2 * vector)), bits_of_quad(quad_of(raw, 2 * vector + 1))
        address = start + 4 * vector * kernel.width * kernel.C.size
        total, other = other, _add_times_C(total, kernel, upper, lower, kernel.held, kernel.state.size == 2, address)
    return _joined(total, other)


@device
def add_B_times_C(total: FloatQuad, kernel: BufferedStep, B: int, C: int, tokens: int) -> FloatQuad:
    """As (slot, token), by one warp."""
    width, other = 16 // kernel.stored.size, (0.0, 0.0, 0.0, 0.0)
    start, row = (
        _token_of_thread(kernel, C, tokens, width),
        B + (cuda.laneid >> 2) * kernel.B_pitch + 16 * (cuda.laneid & 3),
    )
    for vector in unrolled(PASS_COLUMNS // (4 * width)):
        upper, lower = shared_quad(row + 64 * vector), shared_quad(row + 8 * kernel.B_pitch + 64 * vector)
        address = start + 4 * vector * width * kernel.C.size
        total, other = other, _add_times_C(total, kernel, upper, lower, kernel.stored, kernel.stored.size == 2, address)
    return _joined(total, other)


@device
def fold(raw: Floats, kernel: BufferedStep, decay: float, weight: float, x: int, B: int) -> None:
    """S = S decay + (x weights) B, over the shared rows of the buffer's slots. Lane s has slot s's weight."""
    weighted, slot, place, size = floats(WEIGHTED_VALUES), cuda.laneid & 3, cuda.laneid >> 2, kernel.stored.size
    for k in unrolled(CAPACITY // 4):
        factor = cuda.shfl_sync(ALL_LANES, weight, slot + 4 * k)
        for i in unrolled(2):
            address = x + (slot + 4 * k) * kernel.x_pitch + (fragment_row() + 8 * i) * size
            weighted[2 * k + i] = shared_value(address, kernel.stored) * factor
    start = B + slot * kernel.B_pitch + size * ((place >> 1) * kernel.width + (place & 1))
    for vector in unrolled(len(raw) // 8):
        for pair in unrolled(kernel.width // 2):
            added, address = (0.0, 0.0, 0.0, 0.0), start + (4 * kernel.width * vector + 2 * pair) * size
            for k in unrolled(2):
                low = shared_value(address + 8 * k * kernel.B_pitch, kernel.stored)
                b = bits_of(low), bits_of(shared_value(address + (8 * k + 4) * kernel.B_pitch, kernel.stored))
                added = _add_product(added, bits_of_quad(quad_of(weighted, k)), b, True, kernel.stored.code == F32.code)
            for i in unrolled(2):
                (low, high), more = (
                    _pair_of(bits_of_quad(quad_of(raw, 2 * vector + i)), kernel.held, pair),
                    (added[2], added[3]) if i else (added[0], added[1]),
                )
                _set_pair(raw, kernel, vector, i, pair, cuda.fma(low, decay, more[0]), cuda.fma(high, decay, more[1]))
