"""The variants of the Hopper chunk scan, their shared memory and their parameters. No Numba here."""

from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.dsl.language import Count, Element, TensorMap
from ssdnumba.dsl.tiles.order import Order
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, TILE_BYTES, WARPGROUP, round_up
from ssdnumba.dsl.tiles.tensor import DtParams, Sequences, Tensor
from ssdnumba.ops.scan.kernels.arguments import DECAYS_BYTES, Carry, GradBCJob, Heads, Intervals, Schedule
from ssdnumba.ops.scan.kernels.precision import Rounding

SHARED_LIMIT = 227 * 1024
SAVE_INTERVAL = 2 * CHUNK  # tokens between the backward's saved states, which then take no more memory than x
MAX_DSTATE = 256
MAX_PAIRED_DSTATE = 128  # two wider states do not fit in the register file

WORK_STAGES, WORK_TILE_BYTES = 4, 48
SCORE_STAGES = Y_STAGES = 2
MAX_STAGES, MAX_OUTPUT_STAGES = 4, Y_STAGES + MAX_DSTATE // TILE
ENOUGH_STAGES = 3  # a fourth gains less than room for the saved states
DIAGONALS_BYTES = SCORE_STAGES * 2 * 4 * CHUNK
CONTROL_BYTES = 512  # the barriers and the queue of work tiles
PIPELINES_LIMIT = SHARED_LIMIT - CONTROL_BYTES - DIAGONALS_BYTES


@dataclass(frozen=True)
class ChunkScan(Rounding):
    """A walk along sequences, with the state in registers."""

    element: Element
    dstate: int  # padded to whole tiles
    head_tiles: int  # that a block takes together: 1 or 2
    time_fastest: bool = False  # x, B, C and z
    time_fastest_output: bool = False
    gated: bool = False
    # The backward's chunk scans. In reverse x is the gradient of y, and B and C trade places.
    reverse: bool = False
    saves_states: bool = False
    makes_output: bool = True

    entry = "ssdnumba.ops.scan.kernels.hopper.chunk_scan:chunk_scan"
    starts_early = True

    @property
    def threads(self) -> int:
        """A warpgroup of producers, one for the scores, and a consumer for each head tile."""
        return WARPGROUP * (2 + self.head_tiles)

    @property
    def launch_registers(self) -> int:
        """Per thread. The warpgroups then deal this total out anew, and would hang if it were less."""
        return 65536 // self.threads // 8 * 8

    @property
    def producer_registers(self) -> Count:
        return Count(56 if self.head_tiles == 2 else 96)

    @property
    def score_registers(self) -> Count:
        return Count(88 if self.head_tiles == 2 else 128)

    @property
    def consumer_registers(self) -> Count:
        return Count(184 if self.head_tiles == 2 else 256)

    @property
    def decay_warps(self) -> int:
        """One barely keeps up, but with a gate the fourth producer loads z."""
        return 1 if self.gated else 2

    @property
    def wide(self) -> bool:
        return self.dstate > MAX_PAIRED_DSTATE

    @property
    def has_spare_registers(self) -> bool:
        """Then a consumer reads x only once, and starts the state's product without waiting for the one before."""
        return self.head_tiles == 1 and not self.wide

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
    def state_tiles(self) -> int:
        return self.dstate // TILE

    @property
    def state_values(self) -> Count:
        return Count(TILE * self.dstate // WARPGROUP)

    @property
    def state_pairs(self) -> Count:
        return Count(self.state_values.count // 2)

    @property
    def bc_tiles(self) -> int:
        """Of B, and of C if there is an output."""
        return self.state_tiles * (2 if self.makes_output else 1)

    @property
    def stage_bytes(self) -> int:
        """B, C, each head tile's x, then each head tile's decays."""
        return self.bc_tiles * TILE_BYTES + self.head_tiles * (TILE_BYTES + DECAYS_BYTES)

    @property
    def outputs_offset(self) -> int:
        """The scores lie before them."""
        return SCORE_STAGES * self.head_tiles * TILE_BYTES if self.makes_output else 0

    @property
    def output_stages(self) -> int:
        """Saved states leave through these too, a tile at a time, and get the stages that fit."""
        room, stage_bytes = PIPELINES_LIMIT - self.outputs_offset, self.head_tiles * TILE_BYTES
        stages = min(ENOUGH_STAGES, (room - Y_STAGES * stage_bytes) // self.stage_bytes)
        return min(Y_STAGES + self.saves_states * self.state_tiles, (room - stages * self.stage_bytes) // stage_bytes)

    @property
    def stages_offset(self) -> int:
        return self.outputs_offset + self.output_stages * self.head_tiles * TILE_BYTES

    @property
    def stages(self) -> int:
        if (self.dstate, self.head_tiles) == (TILE, 2) and self.makes_output and not (self.gated or self.saves_states):
            return 3  # a fourth fits, but measures 7% slower
        return min(MAX_STAGES, (PIPELINES_LIMIT - self.stages_offset) // self.stage_bytes)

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
    saved: TensorMap  # (slot, channel, head, dstate)


class ChunkScanArguments(NamedTuple):
    maps: Maps
    schedule: Schedule
    sequences: Sequences
    heads: Heads
    dt_params: DtParams
    D: Tensor
    y: Tensor  # for the zeros of padding
    initial: Tensor
    final: Tensor
    carry: Carry
    intervals: Intervals


GRAD_BC_STAGES = 3
INTERVAL_DECAYS_BYTES = 5 * 4 * CHUNK  # one `IntervalDecays`


@dataclass(frozen=True)
class GradBC(Rounding):
    """The gradients of B and C over one interval."""

    element: Element
    width: int  # of a part of dstate: 64 or 128

    entry = "ssdnumba.ops.scan.kernels.hopper.grad_bc:grad_bc"
    threads = 3 * WARPGROUP
    launch_registers = 168
    producer_registers, consumer_registers = Count(40), Count(232)

    @property
    def order(self) -> Order:
        return Order(self.element, row_major=True)

    @property
    def dstate_tiles(self) -> int:
        return self.width // TILE

    @property
    def gradient_values(self) -> Count:
        return Count(TILE * self.width // WARPGROUP)

    @property
    def state_quads(self) -> int:
        """A thread's share of half a state, in units of 16 bytes."""
        return TILE * self.width // (16 * WARPGROUP)

    @property
    def stage_bytes(self) -> int:
        """Both sides' values for two chunks, a state, and the two chunks' decays."""
        return (4 + self.dstate_tiles) * TILE_BYTES + round_up(2 * INTERVAL_DECAYS_BYTES, 1024)

    @property
    def stages_offset(self) -> int:
        """Before the stages lie two chunks of this side's B or C, and three tiles of C B^T."""
        return (2 * self.dstate_tiles + 3) * TILE_BYTES

    @property
    def control_offset(self) -> int:
        return self.stages_offset + GRAD_BC_STAGES * self.stage_bytes

    @property
    def shared_bytes(self) -> int:
        return self.control_offset + 16 * GRAD_BC_STAGES


class SideMaps(NamedTuple):
    values: TensorMap
    bc: TensorMap
    states: TensorMap


class GradBCArguments(NamedTuple):
    C_maps: SideMaps
    B_maps: SideMaps
    job: GradBCJob
