"""The head tiles that a block takes together, and the heads that lie in them."""

from typing import NamedTuple

from ssdnumba.dsl.language import device
from ssdnumba.dsl.tiles.sizes import TILE
from ssdnumba.ops.scan.kernels.arguments import Heads
from ssdnumba.ops.scan.kernels.heads import HeadTile, head_tile_at
from ssdnumba.ops.scan.kernels.hopper.config import ChunkScan, ChunkScanArguments

HeadTiles = tuple[HeadTile, HeadTile]


class BundleHeads(NamedTuple):
    """Without mixed heads each head tile counts as a head, even if both are of one."""

    first: int
    last: int
    total: int
    channel: int  # of the first head, at which the bundle starts

    @device
    def head(self, index: int) -> int:
        return min(self.first + index, self.last)


@device
def head_tiles_of(kernel: ChunkScan, heads: Heads, bundle: int) -> HeadTiles:
    first = bundle * kernel.head_tiles
    return head_tile_at(heads, first), head_tile_at(heads, first + kernel.head_tiles - 1)


@device
def bundle_heads(kernel: ChunkScan, args: ChunkScanArguments, bundle: int) -> BundleHeads:
    one, other = head_tiles_of(kernel, args.heads, bundle)
    if not kernel.mixes_heads:
        return BundleHeads(one.head, other.head, kernel.head_tiles, one.channel)
    first, last = one.channel // args.headdim, (min(other.channel + TILE, args.heads.headdim) - 1) // args.headdim
    before = one.group * args.heads_per_group
    return BundleHeads(before + first, before + last, last - first + 1, one.channel - first * args.headdim)
