"""Finds a head tile, and its part of a tensor."""

from typing import NamedTuple

from ssdnumba.dsl.language import device
from ssdnumba.dsl.tiles.sequences import state_from_channel
from ssdnumba.dsl.tiles.sizes import TILE
from ssdnumba.dsl.tiles.tensor import Matrix, Tensor
from ssdnumba.ops.scan.kernels.arguments import Heads


class HeadTile(NamedTuple):
    head: int
    channel: int  # the first
    group: int


@device
def head_tile_at(heads: Heads, index: int) -> HeadTile:
    head = index // heads.head_tiles_per_head
    return HeadTile(head, (index - head * heads.head_tiles_per_head) * TILE, index // heads.head_tiles_per_group)


@device
def state_of(states: Tensor, heads: Heads, row: int, head_tile: HeadTile) -> Matrix:
    """One head tile of a state, as (channel, dstate). It is empty for `NO_ROW`."""
    return state_from_channel(states, row, head_tile.head, head_tile.channel, heads.headdim, heads.dstate)
