"""The variants of `grad_bc` and `grad_qk`, their shared memory and their parameters. No Numba here."""

from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.dsl.language import Count, Element, TensorMap
from ssdnumba.dsl.tiles.order import Order
from ssdnumba.dsl.tiles.phases import TILE_ANGLES, Rotation, starts_offset
from ssdnumba.dsl.tiles.sizes import CHUNK, HALF, TILE, TILE_BYTES, WARP, WARPGROUP
from ssdnumba.dsl.tiles.tensor import Tensor
from ssdnumba.ops.scan.kernels.arguments import GradBCJob
from ssdnumba.ops.scan.kernels.config import DstatePart
from ssdnumba.ops.scan.kernels.hopper.config import BIASES_BYTES, SAVE_INTERVAL
from ssdnumba.ops.scan.kernels.precision import Rounding

GRAD_BC_CONSUMERS = 3  # warpgroups
PANELS = 5  # see `grad_bc_panels.py`
PANEL_SUMS_BYTES = 4 * (CHUNK + 4 * HALF)  # its rows, then its columns from each warp
INTERVAL_DECAYS_BYTES = 4 * 4 * SAVE_INTERVAL + 16  # one `IntervalDecays`
INTERVAL_SUMS_BYTES = 4 * (3 * SAVE_INTERVAL + WARP) + PANELS * PANEL_SUMS_BYTES  # one `IntervalSums`


@dataclass(frozen=True)
class GradBC(Rounding, DstatePart):
    """The gradients of B and C over one interval."""

    element: Element
    width: int  # of a part of dstate: 64 or 128

    entry = "ssdnumba.ops.scan.kernels.hopper.grad_bc:grad_bc"
    starts_early = True
    blocks_per_task = 1
    threads = (1 + GRAD_BC_CONSUMERS) * WARPGROUP
    launch_registers = 128

    @property
    def producer_registers(self) -> Count:
        return Count(56 if self.width == TILE else 24)

    @property
    def pair_registers(self) -> Count:
        return Count(128 if self.width == TILE else 120)

    @property
    def gradient_registers(self) -> Count:
        return Count(160 if self.width == TILE else 184)

    @property
    def order(self) -> Order:
        return Order(self.element, row_major=True)

    @property
    def stages(self) -> int:
        return 3 if self.width == TILE else 2

    @property
    def stage_bytes(self) -> int:
        """Each side's values for two chunks, and its state."""
        return 2 * (2 + self.dstate_tiles) * TILE_BYTES

    @property
    def stages_offset(self) -> int:
        """Before the stages lie two chunks each of C and B, and the panels of C B^T."""
        return 4 * self.dstate_tiles * TILE_BYTES + PANELS * TILE_BYTES // 2

    @property
    def vectors_offset(self) -> int:
        """Each stage's decays and sums."""
        return self.stages_offset + self.stages * self.stage_bytes

    @property
    def control_offset(self) -> int:
        return self.vectors_offset + self.stages * (INTERVAL_DECAYS_BYTES + INTERVAL_SUMS_BYTES)

    @property
    def shared_bytes(self) -> int:
        return self.control_offset + 16 * (self.stages + 3)  # the barriers, and a unit


@dataclass(frozen=True)
class GradQK(GradBC):
    """Mamba-3's gradients of B and C, over one interval and one tile of dstate. Its stages are those of `GradBC`."""

    entry = "ssdnumba.ops.scan.kernels.hopper.grad_qk:grad_qk"
    record_bytes = starts_offset(1, 2)
    torques_bytes = 2 * 4 * SAVE_INTERVAL * TILE_ANGLES  # of both sides

    @property
    def stages(self) -> int:
        return 2

    @property
    def stages_offset(self) -> int:
        """Before the stages lie two chunks each of C, B, q and k."""
        return 8 * TILE_BYTES

    @property
    def torques_offset(self) -> int:
        """Before them lie the two records of each stage."""
        return self.vectors_offset + self.stages * 2 * self.record_bytes

    @property
    def column_sums_offset(self) -> int:
        """Each warp's."""
        return self.torques_offset + self.torques_bytes

    @property
    def biases_offset(self) -> int:
        return self.column_sums_offset + self.threads // WARP * 4 * TILE

    @property
    def control_offset(self) -> int:
        return self.biases_offset + BIASES_BYTES


class SideMaps(NamedTuple):
    values: TensorMap
    bc: TensorMap
    states: TensorMap


class GradBCArguments(NamedTuple):
    C_maps: SideMaps
    B_maps: SideMaps
    job: GradBCJob


class GradQKArguments(NamedTuple):
    grad_bc: GradBCArguments
    rotation: Rotation
    dlast_k: Tensor  # (sequence, head, dstate): what each sequence's last k gets besides
    bias_shares: tuple[Tensor, Tensor]  # of C and B: (interval and head tile of the head, head, dstate), float32
    torques: Tensor  # (batch, head tile, chunk, tile of dstate): each token's
