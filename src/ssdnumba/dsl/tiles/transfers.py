"""Four warps move a row-major padded tile of 64 x 64 to and from global memory, in any dtype and strides."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import BF16, F32, Element, Pointer, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import bits_of
from ssdnumba.dsl.ptx.memory import (
    global_float_quad,
    global_float_quad_if,
    set_global_float_quad,
    set_global_float_quad_if,
    set_global_quad,
    shared_float_quad,
    start_copy,
)
from ssdnumba.dsl.ptx.registers import Floats, floats, words
from ssdnumba.dsl.tiles.elements import pack_as, set_value_at, to_float, value_at
from ssdnumba.dsl.tiles.padded import PaddedTile
from ssdnumba.dsl.tiles.quads import QUAD, quad_of, set_quad
from ssdnumba.dsl.tiles.sizes import TILE, TILE_PAIRS, WARPGROUP
from ssdnumba.dsl.tiles.tensor import Matrix

_PAIR_STEPS = TILE * TILE // 2 // WARPGROUP


@device
def _vector_at(element: Element, k: int) -> tuple[int, int]:
    """The row and first column of this thread's next 16 bytes."""
    width = 16 // element.size
    index = k * WARPGROUP + cuda.threadIdx.x
    return index // (TILE // width), index % (TILE // width) * width


@device
def _rows_at_a_time(element: Element) -> int:
    return 16 * WARPGROUP // (TILE * element.size)


@device
def _pair_at(matrix: Matrix, k: int) -> tuple[int, int]:
    """Lanes run along whichever axis is dense in global memory."""
    index = k * WARPGROUP + cuda.threadIdx.x
    if abs(matrix.row_stride) < abs(matrix.column_stride):
        return index % TILE, index // TILE * 2
    return index // (TILE // 2), index % (TILE // 2) * 2


@device
def _is_narrow_and_aligned(tile: PaddedTile, matrix: Matrix) -> bool:
    """Whether a float32 tile can move whole vectors of a 16-bit tensor."""
    is_narrow = tile.order.element.code == F32.code and matrix.dtype != F32.code
    return is_narrow and matrix.aligned(matrix.dtype, 2, 16) and matrix.columns % 8 == 0


@device
def start_load(tile: PaddedTile, matrix: Matrix) -> None:
    """The tile is whole after `wait_for_copies` and a barrier."""
    element = tile.order.element
    if matrix.aligned(element.code, element.size, 16):
        (row, column), rows = _vector_at(element, 0), _rows_at_a_time(element)
        source, size = matrix.at(row, column), max(0, min(16, (matrix.columns - column) * element.size))
        for k in unrolled(2 * element.size):
            start_copy(tile.at(row + k * rows, column), source, size if row + k * rows < matrix.rows else 0)
            source += rows * matrix.row_stride
    elif _is_narrow_and_aligned(tile, matrix):
        raw = floats(TILE_PAIRS)
        for k in unrolled(4):
            row, column = _vector_at(BF16, k)
            set_quad(raw, k, global_float_quad_if(matrix.holds(row, column), matrix.at(row, column)))
        for pair in unrolled(len(raw)):
            (row, column), bits = _vector_at(BF16, pair >> 2), bits_of(raw[pair])
            tile.set_pair(
                row, column + 2 * (pair & 3), to_float(bits, matrix.dtype), to_float(bits >> 16, matrix.dtype)
            )
    else:
        for k in range(_PAIR_STEPS):
            row, column = _pair_at(matrix, k)
            left = value_at(matrix, row, column)
            right = value_at(matrix, row, column + 1)
            tile.set_pair(row, column, left, right)


@device
def store_tile(matrix: Matrix, tile: PaddedTile) -> None:
    element = tile.order.element
    if matrix.aligned(element.code, element.size, 16) and matrix.columns % (16 // element.size) == 0:
        (row, column), rows = _vector_at(element, 0), _rows_at_a_time(element)
        target, last = matrix.at(row, column), matrix.rows - row if column < matrix.columns else 0
        for k in unrolled(2 * element.size):
            set_global_float_quad_if(k * rows < last, target, shared_float_quad(tile.at(row + k * rows, column)))
            target += rows * matrix.row_stride
    elif _is_narrow_and_aligned(tile, matrix):
        pairs = words(QUAD)
        for k in unrolled(4):
            row, column = _vector_at(BF16, k)
            for i in unrolled(len(pairs)):
                left, right = tile.pair(row, column + 2 * i)
                pairs[i] = pack_as(left, right, matrix.dtype)
            if matrix.holds(row, column):
                set_global_quad(matrix.at(row, column), quad_of(pairs, 0))
    else:
        for k in range(_PAIR_STEPS):
            row, column = _pair_at(matrix, k)
            left, right = tile.pair(row, column)
            set_value_at(matrix, row, column, left)
            set_value_at(matrix, row, column + 1, right)


@device
def store_in_register_order(address: Pointer, values: Floats) -> None:
    """For a block of one warpgroup. Each thread later reads only what it, or its like in another block, wrote."""
    for i in unrolled(len(values) // 4):
        set_global_float_quad(address + 16 * (WARPGROUP * i + cuda.threadIdx.x), quad_of(values, i))


@device
def load_in_register_order(values: Floats, address: Pointer) -> None:
    for i in unrolled(len(values) // 4):
        set_quad(values, i, global_float_quad(address + 16 * (WARPGROUP * i + cuda.threadIdx.x)))
