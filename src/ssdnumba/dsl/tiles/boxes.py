"""Where TMA finds a 64 x 64 tile of a (batch, token, head, channel) tensor. `plan.tensor_maps` builds the maps.

TMA zero-fills, or does not store, what lies past the end of an axis. A packed sequence ends in the
middle of its tensor, so its map has three axes for the tokens: a window, the token at which that
window ends, and one that takes the window's length off the address again. A box that starts late in
the window then has the next sequence out of bounds. Moving the map's address back would be simpler,
but a load that fills zeros faults unless that address is mapped.
"""

from typing import NamedTuple

from ssdnumba.dsl.language import device
from ssdnumba.dsl.ptx.tma import Coordinates
from ssdnumba.dsl.tiles.order import Order
from ssdnumba.dsl.tiles.sizes import PACKED_WINDOW


class Rows(NamedTuple):
    """The coordinates that choose a box's tokens."""

    first: int
    window_end: int
    outer: int


@device
def rows_from(batch: int, token: int) -> Rows:
    """Up to the tensor's own end."""
    return Rows(token, 0, batch)


@device
def rows_of(packed: bool, batch: int, token: int, count: int) -> Rows:
    """The `count` tokens from `token` on, which are a whole chunk or the end of their sequence."""
    return Rows(PACKED_WINDOW - count, token + count, PACKED_WINDOW) if packed else rows_from(batch, token)


@device
def corner(order: Order, rows: Rows, head: int, channel: int) -> Coordinates:
    dense, slow = (channel, rows.first) if order.row_major else (rows.first, channel)
    return dense, slow, head, rows.window_end, rows.outer
