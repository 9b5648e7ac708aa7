"""The variants of the Hopper sweep, their shared memory and their parameters. No Numba here."""

from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.kernels.arguments import Carry, Heads, KeyWork, Schedule, Sequences, Spans
from ssdnumba.kernels.precision import Rounding
from ssdnumba.runtime.language import Count, Element, TensorMap
from ssdnumba.tiles.order import Order
from ssdnumba.tiles.sizes import BLOCK_BYTES, DECAYS_BYTES, TILE, WARPGROUP, round_up
from ssdnumba.tiles.tensor import Steps, Tensor

SHARED_LIMIT = 227 * 1024
SPAN = 2 * TILE  # tokens between the backward's saved states, which then take no more memory than x
MAX_DSTATE = 256
MAX_PAIRED_DSTATE = 128  # two wider states do not fit in the register file

PIECE_SLOTS, PIECE_BYTES = 4, 48
SCORE_SLOTS = Y_SLOTS = 2
MAX_STAGES, MAX_OUTPUT_SLOTS = 4, Y_SLOTS + MAX_DSTATE // TILE
ENOUGH_STAGES = 3  # a fourth gains less than room for the saved states
DIAGONALS_BYTES = SCORE_SLOTS * 2 * 4 * TILE
CONTROL_BYTES = 512  # the barriers and the queue of pieces
RINGS_LIMIT = SHARED_LIMIT - CONTROL_BYTES - DIAGONALS_BYTES


@dataclass(frozen=True)
class Sweep(Rounding):
    """A walk along sequences, with the state in registers."""

    element: Element
    dstate: int  # padded to whole blocks
    strips: int  # that a block takes together: 1 or 2
    time_fastest: bool = False  # x, B, C and z
    time_fastest_output: bool = False
    gated: bool = False
    # The backward's sweeps. In reverse x is the gradient of y, and B and C trade places.
    reverse: bool = False
    saves_states: bool = False
    makes_output: bool = True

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
    def has_spare_registers(self) -> bool:
        """Then a strip reads x only once, and starts the state's product without waiting for the one before."""
        return self.strips == 1 and not self.wide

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
    def key_blocks(self) -> int:
        """Of B, and of C if there is an output."""
        return self.state_blocks * (2 if self.makes_output else 1)

    @property
    def stage_bytes(self) -> int:
        """B, C, each strip's x, then each strip's decays."""
        return self.key_blocks * BLOCK_BYTES + self.strips * (BLOCK_BYTES + DECAYS_BYTES)

    @property
    def outputs_offset(self) -> int:
        """The scores lie before them."""
        return SCORE_SLOTS * self.strips * BLOCK_BYTES if self.makes_output else 0

    @property
    def output_slots(self) -> int:
        """Saved states leave through these too, a block at a time, and get the slots that fit."""
        room, slot_bytes = RINGS_LIMIT - self.outputs_offset, self.strips * BLOCK_BYTES
        stages = min(ENOUGH_STAGES, (room - Y_SLOTS * slot_bytes) // self.stage_bytes)
        return min(Y_SLOTS + self.saves_states * self.state_blocks, (room - stages * self.stage_bytes) // slot_bytes)

    @property
    def stages_offset(self) -> int:
        return self.outputs_offset + self.output_slots * self.strips * BLOCK_BYTES

    @property
    def stages(self) -> int:
        return min(MAX_STAGES, (RINGS_LIMIT - self.stages_offset) // self.stage_bytes)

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
    spans: Spans


KEY_STAGES = 3
SPAN_DECAYS_BYTES = 5 * 4 * TILE  # one `SpanDecays`


@dataclass(frozen=True)
class KeyGradients(Rounding):
    """The gradients of B and C over one span."""

    element: Element
    width: int  # of a part of dstate: 64 or 128

    entry = "ssdnumba.kernels.hopper.key_gradients:key_gradients"
    threads = 3 * WARPGROUP
    launch_registers = 168
    mover_registers, tile_registers = Count(40), Count(232)

    @property
    def order(self) -> Order:
        return Order(self.element, row_major=True)

    @property
    def blocks(self) -> int:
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
        """Both sides' values for two tiles, a state, and the two tiles' decays."""
        return (4 + self.blocks) * BLOCK_BYTES + round_up(2 * SPAN_DECAYS_BYTES, 1024)

    @property
    def stages_offset(self) -> int:
        """Before the stages lie two tiles of this side's keys, and three of products of keys."""
        return (2 * self.blocks + 3) * BLOCK_BYTES

    @property
    def control_offset(self) -> int:
        return self.stages_offset + KEY_STAGES * self.stage_bytes

    @property
    def shared_bytes(self) -> int:
        return self.control_offset + 16 * KEY_STAGES


class SideMaps(NamedTuple):
    values: TensorMap
    keys: TensorMap
    states: TensorMap


class KeyArguments(NamedTuple):
    C_maps: SideMaps
    B_maps: SideMaps
    work: KeyWork
