"""A warpgroup's asynchronous tile products."""

from ssdnumba.dsl.language import device
from ssdnumba.dsl.ptx.mma import (
    wgmma_commit,
    wgmma_fence,
    wgmma_from_registers,
    wgmma_from_shared,
    wgmma_wait,
    wgmma_wait_for_all_but_one,
)
from ssdnumba.dsl.ptx.registers import Floats, Words, discard, pin
from ssdnumba.dsl.tiles.quads import quad_of
from ssdnumba.dsl.tiles.sizes import TILE_BYTES
from ssdnumba.dsl.tiles.swizzled import LINE_BYTES, Tile


@device
def _descriptor(address: int, summed_axis_is_dense: bool, k: int) -> int:
    """The low word of the descriptor for 16 entries of the summed axis, from 16 `k` on."""
    offset = (k >> 2) * TILE_BYTES + (k & 3) * 32 if summed_axis_is_dense else k * 16 * LINE_BYTES
    return (((address & 0x3FFFF) >> 4) | ((TILE_BYTES >> 4) << 16)) + (offset >> 4)


@device
def _open(total: Floats, accumulate: bool) -> None:
    if accumulate:
        pin(total)
    else:
        discard(total)
    wgmma_fence()


@device
def start_shared_product(total: Floats, a: Tile, b: Tile, depth: int, accumulate: bool) -> None:
    """total = a b, plus total if `accumulate`. `depth` is the length of the summed axis."""
    _open(total, accumulate)
    for k in range(depth // 16):
        left = _descriptor(a.address, a.order.row_major, k)
        right = _descriptor(b.address, not b.order.row_major, k)
        wgmma_from_shared(total, a.order, left, b.order, right, accumulate or k > 0)
    wgmma_commit()


@device
def start_product(total: Floats, a: Words, b: Tile, accumulate: bool) -> None:
    """The same with `a` in registers."""
    pin(a)
    _open(total, accumulate)
    for k in range(len(a) // 4):
        right = _descriptor(b.address, not b.order.row_major, k)
        wgmma_from_registers(total, quad_of(a, k), b.order, right, accumulate or k > 0)
    wgmma_commit()


@device
def finish(total: Floats) -> None:
    """Wait for every product that has started, among them the last into `total`."""
    wgmma_wait()
    pin(total)


@device
def finish_earlier(total: Floats) -> None:
    """The same, but the product that started last may go on. It must not be into `total`."""
    wgmma_wait_for_all_but_one()
    pin(total)
