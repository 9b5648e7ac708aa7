"""Sums over a block of up to 16 warps. Call `share_with_block` for each sum, meet, and then call `sum_over_block`."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device
from ssdnumba.dsl.ptx.memory import set_shared_float, shared_float, shared_memory
from ssdnumba.dsl.tiles.sizes import WARP
from ssdnumba.dsl.tiles.warp_sums import sum_lanes


@device
def share_with_block(value: float, slot: int) -> None:
    """A slot is 32 floats at the start of shared memory."""
    total = sum_lanes(value, 0, 4)
    if cuda.laneid == 0:
        set_shared_float(_place(slot, cuda.threadIdx.x // WARP), total)


@device
def sum_over_block(slot: int) -> float:
    warp = cuda.laneid % 16
    address = _place(slot, warp)
    return sum_lanes(shared_float(address) if warp < cuda.blockDim.x // WARP else 0.0, 0, 3)


@device
def _place(slot: int, warp: int) -> int:
    return shared_memory() + 4 * (slot * WARP + warp)
