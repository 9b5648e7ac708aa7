"""Tiles of 16-bit values in the 128-byte swizzle that TMA and wgmma share."""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.memory import Quad, load_matrices, set_global_float_quad_if, shared_float_quad, store_matrices
from ssdnumba.dsl.ptx.registers import Floats, Words, part_of, words
from ssdnumba.dsl.tiles.fragments import round_into, store_matrix
from ssdnumba.dsl.tiles.order import Order
from ssdnumba.dsl.tiles.quads import quad_of, set_quad
from ssdnumba.dsl.tiles.sizes import TILE, TILE_BYTES, TILE_PAIRS, TILE_VALUES
from ssdnumba.dsl.tiles.tensor import Matrix

LINE_BYTES = 2 * TILE


class Tile(NamedTuple):
    """Tiles of 64 x 64, one after another along whichever axis is longer than 64."""

    address: int
    order: Order

    @device
    def transposed(self) -> "Tile":
        return Tile(self.address, self.order.transposed)

    @device
    def tile(self, index: int) -> "Tile":
        return Tile(self.address + index * TILE_BYTES, self.order)

    @device
    def from_line(self, line: int) -> "Tile":
        """A multiple of 8, where the swizzle repeats."""
        return Tile(self.address + line * LINE_BYTES, self.order)

    @device
    def half(self, index: int) -> "Tile":
        """From column 32 `index` on, as the row-major right operand of a product."""
        return Tile(self.tile(index >> 1).address + (index & 1) * LINE_BYTES // 2, self.order)


@device
def swizzled(line: int, vector: int) -> int:
    """Where the 16 bytes numbered `vector` of a dense line lie in their tile."""
    return line * LINE_BYTES + ((vector ^ (line & 7)) << 4)


@device
def _matrices_at(tile: Tile, k: int) -> int:
    """This lane's address for the 16 x 16 values in its warp's rows and columns 16 `k` on."""
    warp, lane = (cuda.threadIdx.x >> 5) & 3, cuda.threadIdx.x & 31
    if tile.order.row_major:
        return tile.address + (swizzled(16 * warp + (lane & 15), lane >> 4) ^ (32 * k))
    return tile.address + swizzled((lane >> 4) * 8 + (lane & 7), 2 * warp + ((lane >> 3) & 1)) + 16 * LINE_BYTES * k


@device
def load_fragment(pairs: Words, tile: Tile) -> None:
    """A warpgroup reads one tile into registers."""
    for k in range(4):
        set_quad(pairs, k, load_matrices(tile.order, _matrices_at(tile, k)))


@device
def load_half(pairs: Words, tiles: Tile, index: int) -> None:
    """The same for 32 columns, from 32 `index` on."""
    for k in range(2):
        set_quad(pairs, k, load_matrices(tiles.order, _matrices_at(tiles.tile(index >> 1), 2 * (index & 1) + k)))


@device
def store_square(tile: Tile, k: int, pairs: Quad) -> None:
    """The 16 x 16 values in this warp's rows and columns 16 `k` on."""
    store_matrices(tile.order, _matrices_at(tile, k), pairs)


@device
def store_fragment(tile: Tile, pairs: Words) -> None:
    for k in range(4):
        store_square(tile, k, quad_of(pairs, k))


@device
def store_through(tiles: Tile, matrix: Matrix, values: Floats) -> None:
    """As `store_matrix`, but in whole lines where that can be. A warp uses only its own rows of the row-major tiles."""
    element, pairs = tiles.order.element, words(TILE_PAIRS)
    if not (matrix.aligned(element.code, element.size, 16) and matrix.columns % 8 == 0):
        store_matrix(matrix, values)
        return
    first_row, vector = 16 * (cuda.threadIdx.x >> 5 & 3) + (cuda.laneid >> 3), cuda.laneid & 7
    for part in unrolled(len(values) // TILE_VALUES.count):
        round_into(pairs, element, part_of(values, TILE_VALUES, part))
        store_fragment(tiles.tile(part), pairs)
        cuda.syncwarp()
        for step in unrolled(4):
            row, column = first_row + 4 * step, part * TILE + 8 * vector
            line = shared_float_quad(tiles.tile(part).address + swizzled(row, vector))
            set_global_float_quad_if(matrix.holds(row, column), matrix.at(row, column), line)
