"""The variants of the Hopper sweep, their shared memory and their parameters. No Numba here."""

from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.kernels.arguments import Carry, Heads, Schedule, Sequences
from ssdnumba.runtime.language import Count, Element, Kernel, TensorMap
from ssdnumba.tiles.order import Order
from ssdnumba.tiles.sizes import BLOCK_BYTES, DECAYS_BYTES, TILE, WARPGROUP
from ssdnumba.tiles.tensor import Steps, Tensor

SHARED_LIMIT = 227 * 1024
MAX_DSTATE = 256
MAX_PAIRED_DSTATE = 128  # two wider states do not fit in the register file

PIECE_SLOTS, PIECE_BYTES = 4, 48
SCORE_SLOTS = OUTPUT_SLOTS = 2
MAX_STAGES = 4
DIAGONALS_BYTES = SCORE_SLOTS * 2 * 4 * TILE
CONTROL_BYTES = 512  # the barriers and the queue of pieces

EVICT_NORMAL, EVICT_FIRST, EVICT_LAST = 0x10F0 << 48, 0x12F0 << 48, 0x14F0 << 48


@dataclass(frozen=True)
class Sweep(Kernel):
    """A walk along sequences, with the state in registers."""

    element: Element
    dstate: int  # padded to whole blocks
    strips: int  # that a block takes together: 1 or 2
    time_fastest: bool = False  # x, B, C and z
    time_fastest_output: bool = False
    gated: bool = False
    separate_decay: bool = False
    x_policy: int = EVICT_NORMAL
    y_policy: int = EVICT_NORMAL
    bc_policy: int = EVICT_NORMAL
    exp: int = 0

    entry = "ssdnumba.kernels.hopper.sweep:sweep"
    starts_early = True

    @property
    def threads(self) -> int:
        """A warpgroup that moves data, one for the scores, and one for each strip."""
        return WARPGROUP * (2 + self.strips)

    @property
    def launch_registers(self) -> int:
        """Per thread. The warpgroups then deal this total out anew, and would hang if it were less."""
        return 65536 // self.threads // 8 * 8

    @property
    def mover_registers(self) -> Count:
        return Count(56 if self.strips == 2 else 96)

    @property
    def score_registers(self) -> Count:
        return Count(88 if self.strips == 2 else 128)

    @property
    def strip_registers(self) -> Count:
        return Count(184 if self.strips == 2 else 256)

    @property
    def decay_warps(self) -> int:
        """One barely keeps up, but with a gate the fourth mover loads z."""
        return 1 if self.gated else 2

    @property
    def wide(self) -> bool:
        return self.dstate > MAX_PAIRED_DSTATE

    @property
    def input_order(self) -> Order:
        """Of a (token, channel) tile."""
        return Order(self.element, not self.time_fastest)

    @property
    def output_order(self) -> Order:
        return Order(self.element, not self.time_fastest_output)

    @property
    def score_order(self) -> Order:
        return Order(self.element, row_major=True)

    @property
    def state_blocks(self) -> int:
        return self.dstate // TILE

    @property
    def state_values(self) -> Count:
        return Count(TILE * self.dstate // WARPGROUP)

    @property
    def state_pairs(self) -> Count:
        return Count(self.state_values.count // 2)

    @property
    def stage_bytes(self) -> int:
        """B, C, each strip's x, then each strip's decays."""
        return 2 * self.state_blocks * BLOCK_BYTES + self.strips * (BLOCK_BYTES + DECAYS_BYTES)

    @property
    def scores_offset(self) -> int:
        return 0

    @property
    def outputs_offset(self) -> int:
        return SCORE_SLOTS * self.strips * BLOCK_BYTES

    @property
    def stages_offset(self) -> int:
        return self.outputs_offset + OUTPUT_SLOTS * self.strips * BLOCK_BYTES

    @property
    def stages(self) -> int:
        return min(MAX_STAGES, (SHARED_LIMIT - CONTROL_BYTES - DIAGONALS_BYTES - self.stages_offset) // self.stage_bytes)

    @property
    def diagonals_offset(self) -> int:
        return self.stages_offset + self.stages * self.stage_bytes

    @property
    def control_offset(self) -> int:
        return self.diagonals_offset + DIAGONALS_BYTES

    @property
    def shared_bytes(self) -> int:
        return self.control_offset + CONTROL_BYTES


class Maps(NamedTuple):
    x: TensorMap
    B: TensorMap
    C: TensorMap
    z: TensorMap
    y: TensorMap


class SweepArguments(NamedTuple):
    maps: Maps
    schedule: Schedule
    sequences: Sequences
    heads: Heads
    steps: Steps
    D: Tensor
    y: Tensor  # for the zeros of padding
    initial: Tensor
    final: Tensor
    carry: Carry
