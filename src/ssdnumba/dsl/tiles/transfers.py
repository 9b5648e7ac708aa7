"""Four warps move a row-major padded tile of 64 x 64 to and from global memory, in any dtype and strides."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Element, device, unrolled
from ssdnumba.dsl.ptx.memory import set_global_quad, shared_quad, start_copy
from ssdnumba.dsl.tiles.elements import load_element, store_element
from ssdnumba.dsl.tiles.padded import PaddedTile
from ssdnumba.dsl.tiles.sizes import TILE, WARPGROUP
from ssdnumba.dsl.tiles.tensor import Matrix

_PAIR_STEPS = TILE * TILE // 2 // WARPGROUP


@device
def _vector_at(element: Element, k: int) -> tuple[int, int]:
    """The row and first column of this thread's next 16 bytes."""
    width = 16 // element.size
    index = k * WARPGROUP + cuda.threadIdx.x
    return index // (TILE // width), index % (TILE // width) * width


@device
def _pair_at(matrix: Matrix, k: int) -> tuple[int, int]:
    """Lanes run along whichever axis is dense in global memory."""
    index = k * WARPGROUP + cuda.threadIdx.x
    if abs(matrix.row_stride) < abs(matrix.column_stride):
        return index % TILE, index // TILE * 2
    return index // (TILE // 2), index % (TILE // 2) * 2


@device
def start_load(tile: PaddedTile, matrix: Matrix) -> None:
    """The tile is whole after `wait_for_copies` and a barrier."""
    element = tile.order.element
    if matrix.aligned(element.code, element.size, 16):
        for k in unrolled(2 * element.size):
            row, column = _vector_at(element, k)
            size = min(16, (matrix.columns - column) * element.size) if matrix.holds(row, column) else 0
            start_copy(tile.at(row, column), matrix.at(row, column) if size else matrix.address, size)
    else:
        for k in range(_PAIR_STEPS):
            row, column = _pair_at(matrix, k)
            left = load_element(matrix.at(row, column), matrix.dtype, matrix.holds(row, column))
            right = load_element(matrix.at(row, column + 1), matrix.dtype, matrix.holds(row, column + 1))
            tile.set_pair(row, column, left, right)


@device
def store_tile(matrix: Matrix, tile: PaddedTile) -> None:
    element = tile.order.element
    if matrix.aligned(element.code, element.size, 16) and matrix.columns % (16 // element.size) == 0:
        for k in unrolled(2 * element.size):
            row, column = _vector_at(element, k)
            if matrix.holds(row, column):
                set_global_quad(matrix.at(row, column), shared_quad(tile.at(row, column)))
    else:
        for k in range(_PAIR_STEPS):
            row, column = _pair_at(matrix, k)
            left, right = tile.pair(row, column)
            store_element(matrix.at(row, column), matrix.dtype, matrix.holds(row, column), left)
            store_element(matrix.at(row, column + 1), matrix.dtype, matrix.holds(row, column + 1), right)
