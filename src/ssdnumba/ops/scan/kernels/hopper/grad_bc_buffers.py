"""The shared memory of the kernel for the gradients of B and C."""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device
from ssdnumba.dsl.ptx.arithmetic import opaque
from ssdnumba.dsl.ptx.memory import FloatPair, shared_float, shared_memory
from ssdnumba.dsl.tiles.fragments import at_rows
from ssdnumba.dsl.tiles.pipeline import Pipeline
from ssdnumba.dsl.tiles.sizes import CHUNK, HALF, WARP, WARPGROUP
from ssdnumba.dsl.tiles.swizzled import Tile
from ssdnumba.ops.scan.kernels.arguments import B_SIDE
from ssdnumba.ops.scan.kernels.hopper.config import SAVE_INTERVAL
from ssdnumba.ops.scan.kernels.hopper.grad_bc_config import (
    GRAD_BC_CONSUMERS,
    INTERVAL_DECAYS_BYTES,
    INTERVAL_SUMS_BYTES,
    PANEL_SUMS_BYTES,
    GradBC,
)


class IntervalDecays(NamedTuple):
    """In float32. The first four are vectors over the interval's tokens, with decays within a token's chunk."""

    log_decay: int  # s
    dt: int
    from_start: int
    to_end: int
    beyond: int  # (chunk, side): the decay between the chunk and S or E, times that state's unit

    @device
    def with_state(self, side: int, chunk: int) -> FloatPair:
        """Between the side's state and this thread's two rows of the chunk."""
        within = at_rows((self.to_end if side == B_SIDE else self.from_start) + 4 * CHUNK * chunk)
        beyond = shared_float(self.beyond + 8 * chunk + 4 * side)
        return within[0] * beyond, within[1] * beyond


class IntervalSums(NamedTuple):
    """What the consumers leave for the storer, in float32. The first three are vectors over the interval's tokens."""

    r: int
    v: int
    g_dot_x: int
    state_dots: int  # 32 shares of <S, E>
    panels: int

    @device
    def rows_of(self, panel: int) -> int:
        return self.panels + panel * PANEL_SUMS_BYTES

    @device
    def columns_of(self, panel: int, warp: int) -> int:
        return self.rows_of(panel) + 4 * (CHUNK + warp * HALF)


class Inputs(NamedTuple):
    """One side of one head tile."""

    values: Tile  # g or x, with a tile for each chunk
    state: Tile  # S or E, as (channel, dstate)


class Pipelines(NamedTuple):
    bc: Pipeline  # loader -> consumers, once
    weights: Pipeline  # all consumers -> those with the gradients, once. W is then whole, and the stages are free
    inputs: Pipeline  # producers -> consumers. A stage returns with its sums, so the storer counts as a producer


@device
def pipelines_of(kernel: GradBC) -> Pipelines:
    first = shared_memory() + kernel.control_offset
    return Pipelines(Pipeline(first, 1), Pipeline(first + 16, 1), Pipeline(first + 32, kernel.stages))


@device
def set_up_pipelines(kernel: GradBC) -> None:
    pipelines_of(kernel).bc.set_up(tma_threads=1, producer_warps=0, consumer_warps=4 * GRAD_BC_CONSUMERS)
    pipelines_of(kernel).weights.set_up(tma_threads=0, producer_warps=4 * GRAD_BC_CONSUMERS, consumer_warps=8)
    pipelines_of(kernel).inputs.set_up(tma_threads=1, producer_warps=2, consumer_warps=4 * GRAD_BC_CONSUMERS)


@device
def unit_at(kernel: GradBC) -> int:
    """Of W within the chunks, in float16."""
    return shared_memory() + kernel.control_offset + 16 * (2 + kernel.stages)


@device
def bc_at(kernel: GradBC, side: int, chunk: int) -> Tile:
    return Tile(shared_memory(), kernel.order).tile((2 * side + chunk) * kernel.dstate_tiles)


@device
def bc_products_at(kernel: GradBC, panel: int, square: int) -> int:
    """This thread's own 16 bytes of G."""
    return bc_at(kernel, 2, 0).address + 16 * ((2 * panel + square) * WARPGROUP + cuda.threadIdx.x % WARPGROUP)


@device
def inputs_at(kernel: GradBC, stage: int, side: int) -> Inputs:
    first = Tile(shared_memory() + kernel.stages_offset + stage * kernel.stage_bytes, kernel.order)
    values = first.tile(side * (2 + kernel.dstate_tiles))
    return Inputs(values, values.tile(2))


@device
def weights_at(kernel: GradBC, stage: int, later: int, earlier: int) -> Tile:
    """W between two chunks, where the values of a free stage were."""
    return inputs_at(kernel, stage, later).values.tile(earlier)


@device
def vectors_at(kernel: GradBC, stage: int) -> tuple[IntervalDecays, IntervalSums]:
    address = shared_memory() + kernel.vectors_offset + stage * (INTERVAL_DECAYS_BYTES + INTERVAL_SUMS_BYTES)
    first, size = opaque(address), 4 * SAVE_INTERVAL  # or each vector's address is hoisted, and spills
    decays = IntervalDecays(first, first + size, first + 2 * size, first + 3 * size, first + 4 * size)
    first += INTERVAL_DECAYS_BYTES
    return decays, IntervalSums(first, first + size, first + 2 * size, first + 3 * size, first + 3 * size + 4 * WARP)
