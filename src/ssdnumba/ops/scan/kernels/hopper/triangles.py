"""One side of a tile's diagonal, packed as 8 x 8 matrices. Each warp can multiply by a triangle of its own."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.memory import Quad, load_matrices, set_shared_word, store_matrices
from ssdnumba.dsl.ptx.mma import mma_16x8x16
from ssdnumba.dsl.ptx.registers import Floats, Words
from ssdnumba.dsl.tiles.quads import quad_of, set_quad
from ssdnumba.dsl.tiles.swizzled import Tile

MATRIX_BYTES = 128


@device
def _square_at(triangle: Tile, row: int, column: int) -> int:
    """Of 16 x 16 values. Those on the diagonal come first, and lack their matrix of zeros."""
    low, high = min(row, column), max(row, column)
    return triangle.address + MATRIX_BYTES * (3 * row if row == column else 12 + 2 * high * (high - 1) + 4 * low)


@device
def store_triangle_square(triangle: Tile, row: int, column: int, pairs: Quad, is_lower: bool) -> None:
    address = _square_at(triangle, row, column)
    if row != column:
        store_matrices(triangle.order, address + 16 * cuda.laneid, pairs)
        return
    set_shared_word(address + 4 * cuda.laneid, pairs[0])
    set_shared_word(address + MATRIX_BYTES + 4 * cuda.laneid, pairs[1] if is_lower else pairs[2])
    set_shared_word(address + 2 * MATRIX_BYTES + 4 * cuda.laneid, pairs[3])


@device
def add_triangle_product(total: Floats, a: Words, triangle: Tile, is_lower: bool) -> None:
    """total += a triangle, for this warp's rows."""
    element = triangle.order.element
    for row in unrolled(4):
        for column in unrolled(4):
            if column <= row if is_lower else column >= row:
                address = _square_at(triangle, row, column) + 16 * cuda.laneid
                first, second, third, fourth = load_matrices(triangle.order.transposed, address)
                if row == column:
                    second, third, fourth = second if is_lower else 0, 0 if is_lower else second, third
                left, right = 2 * column, 2 * column + 1
                set_quad(total, left, mma_16x8x16(element, quad_of(a, row), (first, second), quad_of(total, left)))
                set_quad(total, right, mma_16x8x16(element, quad_of(a, row), (third, fourth), quad_of(total, right)))
