"""The variants of the Hopper chunk scan, their shared memory and their parameters. No Numba here."""

from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.dsl.language import Count, Element, TensorMap
from ssdnumba.dsl.tiles.order import Order
from ssdnumba.dsl.tiles.phases import Rotation, starts_offset
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, TILE_BYTES, WARPGROUP, round_up
from ssdnumba.dsl.tiles.tensor import DtParams, Sequences, Tensor
from ssdnumba.ops.scan.kernels.arguments import DECAYS_BYTES, Heads, Intervals, Schedule, Snapshots, States
from ssdnumba.ops.scan.kernels.precision import Rounding

SHARED_LIMIT = 227 * 1024
SWIZZLE_BYTES = 1024  # a tile starts at a multiple of these
SAVE_INTERVAL = 2 * CHUNK  # tokens between the backward's saved states, which then take no more memory than x
MAX_DSTATE = 256
MAX_PROLOGUE_DSTATE = 128  # ptxas wants a product's registers at launch, when four warpgroups have too few for more
MAX_PAIRED_DSTATE = 128  # two wider states do not fit in the register file

WORK_STAGES, WORK_TILE_BYTES = 4, 96
SCORE_STAGES = Y_STAGES = 2
MAX_STAGES, MAX_OUTPUT_STAGES = 4, 6
ENOUGH_STAGES = 3  # a fourth gains less than room for the saved states
PROLOGUE_BARRIER = 2  # its one consumer has the first
CONTROL_BYTES = 1024  # the barriers and the queue of work tiles
MIXED_HEADS = 4  # the most that a block's head tiles may hold between them
WARP_CHANNELS = TILE // 4
BIASES_BYTES = 2 * 4 * TILE  # of B and C, for one tile of dstate
TRIANGLE_BYTES = 36 * 128  # the 8 x 8 matrices of a tile that reach its diagonal or lie on one side of it


@dataclass(frozen=True)
class ChunkScan(Rounding):
    """A walk along sequences, with the state in registers."""

    element: Element
    dstate: int  # padded to whole tiles
    head_tiles: int  # that a block takes together: 1 or 2
    time_fastest: bool = False  # x, B, C and z
    time_fastest_output: bool = False
    gated: bool = False
    mixes_heads: bool = False  # a group's channels are cut into head tiles as if they were one head's
    takes_snapshots: bool = False
    # The backward's chunk scans. In reverse x is the gradient of y, and B and C trade places.
    reverse: bool = False
    saves_states: bool = False  # with a gate it then takes dy, and makes dz and g instead of y
    makes_output: bool = True

    entry = "ssdnumba.ops.scan.kernels.hopper.chunk_scan:chunk_scan"
    starts_early = True
    has_prologue = False
    has_own_dt = False  # a token's weight in its own output comes with the record
    prologue_registers = Count(112)

    @property
    def threads(self) -> int:
        """A warpgroup of producers, one for the scores, a consumer for each head tile, and any prologue."""
        return WARPGROUP * (2 + self.head_tiles + self.has_prologue)

    @property
    def launch_registers(self) -> int:
        """Per thread. The warpgroups then deal this total out anew, and would hang if it were less."""
        return 65536 // self.threads // 8 * 8

    @property
    def producer_registers(self) -> Count:
        return Count(56 if self.threads == 4 * WARPGROUP else 96)

    @property
    def score_registers(self) -> Count:
        return Count(88 if self.threads == 4 * WARPGROUP else 128)

    @property
    def consumer_registers(self) -> Count:
        return Count(184 if self.head_tiles == 2 else 256)

    @property
    def heads(self) -> int:
        """That have decays and scores of their own in a block."""
        return MIXED_HEADS if self.mixes_heads else self.head_tiles

    @property
    def ungates(self) -> bool:
        return self.gated and self.saves_states

    @property
    def outputs(self) -> int:
        """Tiles that each chunk of a head tile makes."""
        return self.makes_output + self.ungates

    @property
    def wide(self) -> bool:
        return self.dstate > MAX_PAIRED_DSTATE

    @property
    def has_spare_registers(self) -> bool:
        """Then a consumer reads x only once, and starts the state's product without waiting for the one before."""
        return self.head_tiles == 1 and not self.wide

    @property
    def prefetches_dt(self) -> bool:
        """Among the states' writes a load takes longer than two chunks of one head tile. Pairs measure slower so."""
        return self.saves_states and self.head_tiles == 1 and not self.wide

    @property
    def updates_last(self) -> bool:
        """Or the reads of a triangle would queue behind the state's product."""
        return self.mixes_heads and not self.has_spare_registers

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
    def record_offset(self) -> int:
        """In a stage it follows B, C, each head tile's x, and each head's decays."""
        return (self.bc_tiles + self.head_tiles) * TILE_BYTES + self.heads * DECAYS_BYTES

    @property
    def record_bytes(self) -> int:
        """Of what the loader brings for a prologue with each chunk."""
        return 0

    @property
    def prologue_bytes(self) -> int:
        """That it has to itself."""
        return 0

    @property
    def stage_bytes(self) -> int:
        return self.record_offset + round_up(self.record_bytes, SWIZZLE_BYTES)

    @property
    def score_bytes(self) -> int:
        return TRIANGLE_BYTES if self.mixes_heads else TILE_BYTES

    @property
    def diagonals_bytes(self) -> int:
        return SCORE_STAGES * max(2, self.heads) * 4 * CHUNK

    @property
    def pipelines_limit(self) -> int:
        return SHARED_LIMIT - CONTROL_BYTES - self.prologue_bytes - self.diagonals_bytes

    @property
    def outputs_offset(self) -> int:
        """The scores lie before them."""
        return SCORE_STAGES * self.heads * self.score_bytes if self.makes_output else 0

    @property
    def output_stages(self) -> int:
        """Saved states leave through these too, a tile at a time, and get the stages that fit."""
        room, stage_bytes = self.pipelines_limit - self.outputs_offset, self.head_tiles * TILE_BYTES
        # A state of one tile asks for two as well: a pair then measures 3% faster than with a fourth stage of inputs.
        wanted = min(MAX_OUTPUT_STAGES, Y_STAGES * max(1, self.outputs) + self.saves_states * max(2, self.state_tiles))
        # z and dy are loaded ahead into these stages, past those of a saved state.
        fewest = Y_STAGES + self.ungates * self.state_tiles
        stages = min(ENOUGH_STAGES, (room - fewest * stage_bytes) // self.stage_bytes)
        return min(wanted, (room - stages * self.stage_bytes) // stage_bytes)

    @property
    def stages_offset(self) -> int:
        return self.outputs_offset + self.output_stages * self.head_tiles * TILE_BYTES

    @property
    def stages(self) -> int:
        if (self.dstate, self.head_tiles) == (TILE, 2) and self.makes_output and not (self.gated or self.saves_states):
            return 3  # a fourth fits, but measures 7% slower
        return min(MAX_STAGES, (self.pipelines_limit - self.stages_offset) // self.stage_bytes)

    @property
    def diagonals_offset(self) -> int:
        return self.stages_offset + self.stages * self.stage_bytes

    @property
    def prologue_offset(self) -> int:
        return self.diagonals_offset + self.diagonals_bytes

    @property
    def control_offset(self) -> int:
        return self.prologue_offset + self.prologue_bytes

    @property
    def shared_bytes(self) -> int:
        return self.control_offset + CONTROL_BYTES


@dataclass(frozen=True)
class RotatingChunkScan(ChunkScan):
    """For Mamba-3. Each head has a k and a q of its own, so a block takes one head tile."""

    turned_tiles: int = 1  # of dstate

    entry = "ssdnumba.ops.scan.kernels.hopper.chunk_scan:rotating_chunk_scan"
    has_prologue = has_own_dt = True

    @property
    def record_bytes(self) -> int:
        return starts_offset(self.turned_tiles, self.element.size)

    @property
    def prologue_bytes(self) -> int:
        return self.state_tiles * BIASES_BYTES

    @property
    def bias_values(self) -> Count:
        return Count(16 * self.state_tiles)


@dataclass(frozen=True)
class ConvolvingChunkScan(ChunkScan):
    """For the mixer. A pair would leave no registers for the prologue, so a block takes one head tile."""

    entry = "ssdnumba.ops.scan.kernels.hopper.chunk_scan:convolving_chunk_scan"
    has_prologue = True
    width = 4


class Maps(NamedTuple):
    x: TensorMap
    B: TensorMap
    C: TensorMap
    z: TensorMap
    y: TensorMap
    dy: TensorMap
    dz: TensorMap
    saved: TensorMap  # (slot, channel, head, dstate)


class ChunkScanArguments(NamedTuple):
    maps: Maps
    schedule: Schedule
    sequences: Sequences
    heads: Heads  # if head tiles mix heads, the tensors and this record have each group as one head
    headdim: int  # and these two are the true sizes
    heads_per_group: int
    dt_params: DtParams
    D: Tensor
    y: Tensor  # for the zeros of padding
    dz: Tensor
    states: States
    intervals: Intervals
    snapshots: Snapshots


class RotatingChunkScanArguments(NamedTuple):
    scan: ChunkScanArguments
    rotation: Rotation


class Convolution(NamedTuple):
    """The channels count through all heads."""

    x: Tensor
    weight: Tensor  # (channel, tap)
    bias: Tensor
    initial: Tensor  # (row, channel, place), the last `width - 1` places
    initial_rows: Tensor
    initial_pool: int
    row_tokens: int  # not 0 if the sequences are documents, of which only a row's first has an initial state
    convolved: Tensor  # like x. A scan that saves states may fill it, for the gradients of B and C


class ConvolvingChunkScanArguments(NamedTuple):
    scan: ChunkScanArguments
    convolution: Convolution
