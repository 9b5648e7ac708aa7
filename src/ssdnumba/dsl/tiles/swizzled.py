"""Tiles of 16-bit values in the 128-byte swizzle that TMA and wgmma share."""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device
from ssdnumba.dsl.ptx.memory import Quad, load_matrices, store_matrices
from ssdnumba.dsl.ptx.registers import Words
from ssdnumba.dsl.tiles.order import Order
from ssdnumba.dsl.tiles.quads import quad_of, set_quad
from ssdnumba.dsl.tiles.sizes import TILE, TILE_BYTES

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
def store_square(tile: Tile, k: int, pairs: Quad) -> None:
    """The 16 x 16 values in this warp's rows and columns 16 `k` on."""
    store_matrices(tile.order, _matrices_at(tile, k), pairs)


@device
def store_fragment(tile: Tile, pairs: Words) -> None:
    for k in range(4):
        store_square(tile, k, quad_of(pairs, k))
