"""The head tiles that a block takes together, and the heads that lie in them."""

from typing import NamedTuple

from ssdnumba.dsl.language import device
from ssdnumba.dsl.tiles.sizes import TILE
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


class Bundle(NamedTuple):
    head_tiles: HeadTiles
    heads: BundleHeads


@device
def bundle_at(kernel: ChunkScan, args: ChunkScanArguments, index: int) -> Bundle:
    one = head_tile_at(args.heads, index * kernel.head_tiles)
    other = head_tile_at(args.heads, (index + 1) * kernel.head_tiles - 1)
    if not kernel.mixes_heads:
        return Bundle((one, other), BundleHeads(one.head, other.head, kernel.head_tiles, one.channel))
    first, last = one.channel // args.headdim, (min(other.channel + TILE, args.heads.headdim) - 1) // args.headdim
    before, channel = one.group * args.heads_per_group, one.channel - first * args.headdim
    return Bundle((one, other), BundleHeads(before + first, before + last, last - first + 1, channel))
