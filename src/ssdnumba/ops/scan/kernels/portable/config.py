"""The variants of the portable kernels, their shared memory and their parameters. No Numba here."""

from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.dsl.language import F32, Element, Pointer
from ssdnumba.dsl.tiles.order import Order
from ssdnumba.dsl.tiles.sizes import TILE, WARPGROUP
from ssdnumba.dsl.tiles.tensor import DtParams, Sequences, Tensor
from ssdnumba.ops.scan.kernels.arguments import DECAYS_BYTES, Heads, Intervals, Schedule, Snapshots, States
from ssdnumba.ops.scan.kernels.config import DstatePart
from ssdnumba.ops.scan.kernels.precision import Rounding

VECTOR_BYTES = DECAYS_BYTES + 3 * 4 * TILE + 16  # `PreciseDecays`


@dataclass(frozen=True)
class Portable(Rounding):
    element: Element  # of the tiles in shared memory

    threads = WARPGROUP
    tiles = 4

    @property
    def order(self) -> Order:
        return Order(self.element, row_major=True)

    @property
    def pitch(self) -> int:
        return TILE * self.element.size + 16

    @property
    def vectors_offset(self) -> int:
        return self.tiles * TILE * self.pitch

    @property
    def shared_bytes(self) -> int:
        return self.work_range_offset + 32

    @property
    def work_range_offset(self) -> int:
        return self.vectors_offset + VECTOR_BYTES

    @property
    def blocks_per_sm(self) -> int:
        return 2 if self.element == F32 else 3


@dataclass(frozen=True)
class PortableChunkScan(Portable):
    reverse: bool = False  # then x is the gradient of y, and B and C trade places

    entry = "ssdnumba.ops.scan.kernels.portable.chunk_scan:portable_chunk_scan"


@dataclass(frozen=True)
class PortableGradBC(Portable, DstatePart):
    width: int  # of a part of dstate: 64 or 128

    entry = "ssdnumba.ops.scan.kernels.portable.grad_bc:portable_grad_bc"
    blocks_per_task = 2  # one for each side
    tiles, blocks_per_sm = 5, 2


@dataclass(frozen=True)
class PortableScores(Portable):
    entry = "ssdnumba.ops.scan.kernels.portable.scores:portable_scores"
    tiles = 2


class PortableScoresArguments(NamedTuple):
    B: Tensor
    C: Tensor
    scores: Tensor  # (chunk, group, 64 x 64), float32
    sequences: Sequences
    chunks: Intervals
    groups: int
    dstate: int


class PortableChunkScanArguments(NamedTuple):
    x: Tensor
    B: Tensor
    C: Tensor
    z: Tensor
    y: Tensor  # absent in a pass for the states alone
    dy: Tensor  # with it, y gets g, the gradient of y before the gate
    dz: Tensor
    saved: Tensor  # (slot, channel, head, dstate)
    D: Tensor
    dt_params: DtParams
    schedule: Schedule
    sequences: Sequences
    heads: Heads
    states: States
    intervals: Intervals
    snapshots: Snapshots
    scores: Tensor  # if absent, each block makes its own
    scratch: Pointer  # each block's float32 state
    own_dt: Tensor  # if present, a token's weight in its own output
