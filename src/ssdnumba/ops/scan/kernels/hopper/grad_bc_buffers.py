"""The shared memory of the kernel for the gradients of B and C."""

from typing import NamedTuple

from ssdnumba.dsl.language import device
from ssdnumba.dsl.ptx.memory import shared_memory
from ssdnumba.dsl.tiles.pipeline import Pipeline
from ssdnumba.dsl.tiles.sizes import CHUNK
from ssdnumba.dsl.tiles.swizzled import Tile
from ssdnumba.ops.scan.kernels.hopper.config import GRAD_BC_STAGES, INTERVAL_DECAYS_BYTES, TOKEN_SUMS_BYTES, GradBC

CROSSING = 2  # among the tiles of G


class IntervalDecays(NamedTuple):
    """float32 vectors over one chunk of an interval. On B's side time runs backwards."""

    log_decay: int  # s, or -s: a row's minus a column's is the pair's log decay
    state_decay: int  # between the token and the interval's state, times that state's unit
    row_weight: int  # 1, or dt
    column_weight: int  # dt, or 1
    crossing: int  # the decay between the token and the interval's middle; for columns, times their weight


class TokenSums(NamedTuple):
    """float32 vectors over one chunk, which the consumers leave for a producer to store."""

    through_state: int  # r, or v
    pairs: int  # the row's or the column's sum
    own: int  # g . x


class Inputs(NamedTuple):
    """One head tile over the interval. The pipeline's first and last positions hold the other side's B or C instead."""

    own: Tile  # a tile for each chunk
    other: Tile
    state: Tile  # (channel, dstate)
    decays: int

    @device
    def decays_of(self, chunk: int) -> IntervalDecays:
        first, size = self.decays + chunk * INTERVAL_DECAYS_BYTES, 4 * CHUNK
        return IntervalDecays(first, first + size, first + 2 * size, first + 3 * size, first + 4 * size)

    @device
    def sums_of(self, chunk: int) -> TokenSums:
        first = self.decays + 2 * INTERVAL_DECAYS_BYTES + chunk * TOKEN_SUMS_BYTES
        return TokenSums(first, first + 4 * CHUNK, first + 8 * CHUNK)


@device
def grad_bc_pipeline(kernel: GradBC) -> Pipeline:
    return Pipeline(shared_memory() + kernel.control_offset, GRAD_BC_STAGES)


@device
def inputs_at(kernel: GradBC, stage: int) -> Inputs:
    own = Tile(shared_memory() + kernel.stages_offset + stage * kernel.stage_bytes, kernel.order)
    return Inputs(own, own.tile(2), own.tile(4), own.tile(4 + kernel.dstate_tiles).address)


@device
def own_bc(kernel: GradBC, chunk: int) -> Tile:
    return Tile(shared_memory(), kernel.order).tile(chunk * kernel.dstate_tiles)


@device
def other_bc(kernel: GradBC, stage: int, chunk: int) -> Tile:
    return inputs_at(kernel, stage).own.tile(chunk * kernel.dstate_tiles)


@device
def bc_products(kernel: GradBC, index: int) -> Tile:
    """G, rounded: each chunk with itself, then the pair that crosses the middle."""
    return own_bc(kernel, 2).tile(index)


@device
def state_dots_at(kernel: GradBC, stage: int) -> int:
    """Four warps' shares of <S, E>."""
    return shared_memory() + kernel.control_offset + 16 * (GRAD_BC_STAGES + stage)
