"""Where TMA finds a 64 x 64 block of a (batch, token, head, channel) tensor. `plan.tensor_maps` builds the maps."""

from ssdnumba.ptx.tma import Coordinates
from ssdnumba.runtime.language import device
from ssdnumba.tiles.order import Order
from ssdnumba.tiles.sizes import TILE


@device
def corner(order: Order, batch: int, token: int, count: int, head: int, channel: int) -> Coordinates:
    """The box that starts at `token`. TMA zero-fills, or does not store, all but its first `count` tokens.

    Channel-fastest maps have two token axes: a window of 64, and where that window ends. Starting
    late in the window puts the unwanted tokens out of bounds, wherever a packed sequence ends.
    Time-fastest tensors are never packed, so their own end serves.
    """
    if order.row_major:
        return channel, TILE - count, head, token + count, batch
    return token, channel, head, 0, batch
