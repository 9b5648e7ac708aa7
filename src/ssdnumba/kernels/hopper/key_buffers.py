"""The shared memory of the kernel for the gradients of B and C."""

from typing import NamedTuple

from ssdnumba.kernels.hopper.config import KEY_STAGES, SPAN_DECAYS_BYTES, KeyGradients
from ssdnumba.ptx.memory import shared_memory
from ssdnumba.runtime.language import device
from ssdnumba.tiles.ring import Ring
from ssdnumba.tiles.sizes import TILE
from ssdnumba.tiles.swizzled import Tile


class SpanDecays(NamedTuple):
    """float32 vectors over one tile of a span. On B's side time runs backwards."""

    log_decay: int  # s, or -s: a row's minus a column's is the pair's log decay
    state_decay: int  # between the token and the span's state, times that state's unit
    row_weight: int  # 1, or dt
    column_weight: int  # dt, or 1
    crossing: int  # the decay between the token and the span's middle; for columns, times their weight


class KeyStage(NamedTuple):
    """One strip over the span. The ring's first and last turns hold the other side's keys instead."""

    own: Tile  # a block for each tile
    other: Tile
    state: Tile  # (channel, dstate)
    decays: int

    @device
    def decays_of(self, tile: int) -> SpanDecays:
        first, size = self.decays + tile * SPAN_DECAYS_BYTES, 4 * TILE
        return SpanDecays(first, first + size, first + 2 * size, first + 3 * size, first + 4 * size)


@device
def key_ring(kernel: KeyGradients) -> Ring:
    return Ring(shared_memory() + kernel.control_offset, KEY_STAGES)


@device
def key_stage(kernel: KeyGradients, slot: int) -> KeyStage:
    own = Tile(shared_memory() + kernel.stages_offset + slot * kernel.stage_bytes, kernel.order)
    return KeyStage(own, own.block(2), own.block(4), own.block(4 + kernel.blocks).address)


@device
def own_keys(kernel: KeyGradients, tile: int) -> Tile:
    return Tile(shared_memory(), kernel.order).block(tile * kernel.blocks)


@device
def other_keys(kernel: KeyGradients, slot: int, tile: int) -> Tile:
    return key_stage(kernel, slot).own.block(tile * kernel.blocks)


@device
def key_products(kernel: KeyGradients, index: int) -> Tile:
    """G, rounded: each tile with itself, then the pair that crosses the middle."""
    return own_keys(kernel, 2).block(index)
