"""Tiles with padded lines, and their products by a warp. They run on every GPU from sm_80."""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import F32, Count, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import bits_of, float_from_bits, opaque, pack
from ssdnumba.dsl.ptx.memory import (
    FloatPair,
    Quad,
    load_matrices,
    set_shared_float_pair,
    set_shared_word,
    shared_float_pair,
    shared_word,
)
from ssdnumba.dsl.ptx.mma import mma_16x8x16, mma_tf32
from ssdnumba.dsl.ptx.registers import Floats, floats, words
from ssdnumba.dsl.tiles.elements import unpack
from ssdnumba.dsl.tiles.fragments import at_columns, fragment_column, fragment_row, load_columns, weigh_columns
from ssdnumba.dsl.tiles.order import Order
from ssdnumba.dsl.tiles.quads import QUAD, quad_of, set_quad
from ssdnumba.dsl.tiles.sizes import WARP

TF32_BITS = -(1 << 13)
_WIDEST_OPERAND = Count(32)  # words of a right operand of 128 columns. A narrower one leaves the rest unused


class PaddedTile(NamedTuple):
    address: int
    pitch: int  # bytes from one dense line to the next. 16 more than its data keeps 8 lines in distinct banks
    order: Order

    @device
    def transposed(self) -> "PaddedTile":
        return PaddedTile(self.address, self.pitch, self.order.transposed)

    @device
    def at(self, row: int, column: int) -> int:
        line, index = (row, column) if self.order.row_major else (column, row)
        return self.address + line * self.pitch + index * self.order.element.size

    @device
    def pair(self, row: int, column: int) -> FloatPair:
        """Two neighbours in a dense line."""
        if self.order.element.code == F32.code:
            return shared_float_pair(self.at(row, column))
        return unpack(self.order.element, shared_word(self.at(row, column)))

    @device
    def set_pair(self, row: int, column: int, left: float, right: float) -> None:
        if self.order.element.code == F32.code:
            set_shared_float_pair(self.at(row, column), (left, right))
        else:
            set_shared_word(self.at(row, column), pack(self.order.element, left, right))


@device
def write_fragment(tile: PaddedTile, values: Floats) -> None:
    """Round into a row-major tile."""
    for pair in unrolled(len(values) // 2):
        row, column = fragment_row() + 8 * (pair & 1), fragment_column() + 8 * (pair >> 1)
        tile.set_pair(row, column, values[2 * pair], values[2 * pair + 1])


@device
def read_fragment(values: Floats, tile: PaddedTile) -> None:
    for pair in unrolled(len(values) // 2):
        row, column = fragment_row() + 8 * (pair & 1), fragment_column() + 8 * (pair >> 1)
        values[2 * pair], values[2 * pair + 1] = tile.pair(row, column)


@device
def _four_matrices(tile: PaddedTile, row: int, column: int, by_rows: bool) -> Quad:
    """16 rows of 32 bytes as four matrices. A right operand needs those of 8 rows in neighbouring registers."""
    lane, width = cuda.threadIdx.x % WARP, 16 // tile.order.element.size
    down, across = (lane >> 4, lane >> 3 & 1) if by_rows else (lane >> 3 & 1, lane >> 4)
    row, column, line = row + 8 * down, column + width * across, lane & 7
    address = tile.at(row + line, column) if tile.order.row_major else tile.at(row, column + line)
    return load_matrices(tile.order, address)


@device
def add_product(total: Floats, a: PaddedTile, b: PaddedTile, depth: int) -> None:
    """total += a b. Warp w of the block takes rows 16 w on. `depth` is the length of the summed axis."""
    _add_product(total, a, b, depth, is_weighted=False, weights=0)


@device
def add_weighted_product(total: Floats, a: PaddedTile, weights: int, b: PaddedTile, depth: int) -> None:
    """The same, with a shared float32 vector that scales the columns of `a`, which must not be row-major."""
    _add_product(total, a, b, depth, is_weighted=True, weights=weights)


@device
def _add_product(total: Floats, a: PaddedTile, b: PaddedTile, depth: int, is_weighted: bool, weights: int) -> None:
    if a.order.element.code == F32.code:
        _add_float32_product(total, a, b, depth, is_weighted, weights)
        return
    element, pairs, factors = a.order.element, words(QUAD), floats(QUAD)
    for k in unrolled(depth // 16):
        set_quad(pairs, 0, _four_matrices(a, 16 * (cuda.threadIdx.x // WARP), 16 * k, by_rows=False))
        if is_weighted:
            load_columns(factors, weights + 4 * 16 * k)
            weigh_columns(pairs, pairs, element, factors)
        left = quad_of(pairs, 0)
        for j in unrolled(len(total) // 8):
            first, second, third, fourth = _four_matrices(b.transposed(), 16 * j, 16 * k, by_rows=True)
            for half in range(2):
                right = (third, fourth) if half else (first, second)
                set_quad(total, 2 * j + half, mma_16x8x16(element, left, right, quad_of(total, 2 * j + half)))


@device
def tf32_rest(bits: int) -> int:
    """What TF32 drops of a float32."""
    return bits_of(float_from_bits(bits) - float_from_bits(bits & TF32_BITS))


@device
def _float32_operand(tile: PaddedTile, row: int, k: int, interleaved: bool, by_rows: bool) -> Quad:
    """As `_four_matrices`.

    Lines that run across the summed axis would meet in the same banks, so both operands then take it in another order.
    """
    if not interleaved:
        return _four_matrices(tile, row, k, by_rows)
    row, k = row + (cuda.threadIdx.x % WARP >> 2), k + 2 * (cuda.threadIdx.x & 3)
    first, below = shared_word(tile.at(row, k)), shared_word(tile.at(row + 8, k))
    beside, last = shared_word(tile.at(row, k + 1)), shared_word(tile.at(row + 8, k + 1))
    return (first, beside, below, last) if by_rows else (first, below, beside, last)


@device
def _times(bits: int, factor: float) -> int:
    return bits_of(float_from_bits(bits) * factor)


@device
def _add_float32_product(
    total: Floats, a: PaddedTile, b: PaddedTile, depth: int, is_weighted: bool, weights: int
) -> None:
    """Each operand is two TF32 numbers. Only the product of the two small ones is left out."""
    interleaved = b.order.row_major or not a.order.row_major
    right = words(_WIDEST_OPERAND)
    for k in range(0, opaque(depth), 16):
        for half in unrolled(2):
            left = _float32_operand(a, 16 * (cuda.threadIdx.x // WARP), k + 8 * half, interleaved, by_rows=False)
            if is_weighted:
                one, other = at_columns(weights + 4 * k, half)
                left = _times(left[0], one), _times(left[1], one), _times(left[2], other), _times(left[3], other)
            small_left = tf32_rest(left[0]), tf32_rest(left[1]), tf32_rest(left[2]), tf32_rest(left[3])
            for j in unrolled(len(total) // 8):
                set_quad(right, j, _float32_operand(b.transposed(), 16 * j, k + 8 * half, interleaved, by_rows=True))
            for term in unrolled(3):  # outermost, so that a sum's next product need not wait for its last
                for j in unrolled(len(total) // 4):
                    pair = right[2 * j], right[2 * j + 1]
                    pair = (tf32_rest(pair[0]), tf32_rest(pair[1])) if term == 2 else pair
                    set_quad(total, j, mma_tf32(small_left if term == 1 else left, pair, quad_of(total, j)))
