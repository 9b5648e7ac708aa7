"""Tiles of 16-bit values in the 128-byte swizzle that TMA and wgmma share."""

from typing import NamedTuple

from ssdnumba.ptx.memory import Quad, load_matrices, store_matrices
from ssdnumba.ptx.registers import Words
from ssdnumba.ptx.threads import thread_index
from ssdnumba.runtime.language import device
from ssdnumba.tiles.order import Order
from ssdnumba.tiles.quads import quad_of, set_quad
from ssdnumba.tiles.sizes import BLOCK_BYTES, TILE

LINE_BYTES = 2 * TILE


class Tile(NamedTuple):
    """Blocks of 64 x 64, one after another along whichever axis is longer than 64."""

    address: int
    order: Order

    @device
    def transposed(self) -> "Tile":
        return Tile(self.address, self.order.transposed)

    @device
    def block(self, index: int) -> "Tile":
        return Tile(self.address + index * BLOCK_BYTES, self.order)


@device
def swizzled(line: int, chunk: int) -> int:
    """Where the 16 bytes numbered `chunk` of a dense line lie in their block."""
    return line * LINE_BYTES + ((chunk ^ (line & 7)) << 4)


@device
def _matrices_at(tile: Tile, step: int) -> int:
    """This lane's address for the 16 x 16 values in its warp's rows and columns 16 `step` on."""
    warp, lane = (thread_index() >> 5) & 3, thread_index() & 31
    if tile.order.row_major:
        return tile.address + (swizzled(16 * warp + (lane & 15), lane >> 4) ^ (32 * step))
    return tile.address + swizzled((lane >> 4) * 8 + (lane & 7), 2 * warp + ((lane >> 3) & 1)) + 16 * LINE_BYTES * step


@device
def load_fragment(pairs: Words, tile: Tile) -> None:
    """A warpgroup reads one block into registers."""
    for step in range(4):
        set_quad(pairs, step, load_matrices(tile.order, _matrices_at(tile, step)))


@device
def store_square(tile: Tile, step: int, pairs: Quad) -> None:
    """The 16 x 16 values in this warp's rows and columns 16 `step` on."""
    store_matrices(tile.order, _matrices_at(tile, step), pairs)


@device
def store_fragment(tile: Tile, pairs: Words) -> None:
    for step in range(4):
        store_square(tile, step, quad_of(pairs, step))
