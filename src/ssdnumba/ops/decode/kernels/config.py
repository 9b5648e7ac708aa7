"""The kernels' variants and parameters. No Numba here."""

import os
from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.dsl.language import Count, Element, Kernel
from ssdnumba.dsl.tiles.sizes import TILE, WARPGROUP
from ssdnumba.dsl.tiles.tensor import DtParams, Tensor, Vector
from ssdnumba.ops.decode.spec import CAPACITY, MAX_TOKENS

PASS_COLUMNS = 2 * TILE  # of the state, that a block holds at a time for 64 channels
CHANNELS_PITCH = 4 * (TILE + 8)  # bytes in a shared row of x


@dataclass(frozen=True)
class Decode(Kernel):
    state: Element
    vectors: bool  # the state moves 16 bytes at a time, and A is the same along dstate
    starts_early: bool = False  # it can from sm_90 on

    entry = "ssdnumba.ops.decode.kernels.decode_step:decode_step"
    threads = 128
    blocks_per_sm = 4
    rows = 8  # of the state, in each thread

    @property
    def width(self) -> Count:
        """Consecutive values of a row in each thread."""
        return Count(16 // self.state.size if self.vectors else 1)


class DecodeArguments(NamedTuple):
    state: Tensor
    x: Tensor
    B: Tensor
    C: Tensor
    D: Tensor
    z: Tensor
    y: Tensor
    indices: Tensor
    dt_params: DtParams  # with dt as (batch, head, channel), and A as (head, channel, dstate)
    pool: int
    nheads: int
    heads_per_group: int
    headdim: int
    dstate: int
    bc_in_pairs: int  # whether a word of B or C holds two neighbours
    lane_bits: int  # 2**lane_bits lanes share a row: from `rows` to 32
    warps_per_head: int
    warps: int


@dataclass(frozen=True)
class BufferedStep(Kernel):
    """A block takes one head tile of one row."""

    state: Element
    vectors: bool  # the state moves 16 bytes at a time
    stored: Element  # the buffer's
    wide: bool  # the state has more columns than one pass takes
    starts_early: bool = False

    entry = "ssdnumba.ops.decode.kernels.buffered_step:buffered_step"
    threads = WARPGROUP

    @property
    def packs_state(self) -> bool:
        """Whether a register holds two of its values."""
        return self.vectors and self.state.size == 2

    @property
    def width(self) -> int:
        """Neighbours in a row of the state that one thread holds."""
        return 8 if self.packs_state else 4

    @property
    def state_words(self) -> Count:
        return Count(TILE * PASS_COLUMNS // WARPGROUP * 4 // self.width)

    @property
    def stored_vector(self) -> Vector:
        return Vector(self.stored, 4)

    @property
    def stored_words(self) -> Count:
        """Of a thread's four vectors of B and two of x."""
        return Count(6 * self.stored_vector.words)

    @property
    def pitch(self) -> int:
        """Bytes in a shared row of B or C. The padding spreads the fold's reads over the banks."""
        return 4 * (PASS_COLUMNS + (4 if self.packs_state else 16))

    @property
    def shared_bytes(self) -> int:
        return (CAPACITY + 2 * MAX_TOKENS) * (self.pitch + CHANNELS_PITCH) + 4 * MAX_TOKENS * (2 * CAPACITY + 1)

    @property
    def blocks_per_sm(self) -> int:
        if self.wide or not self.vectors:
            return 3 if self.vectors else 2
        return 4 + self.packs_state - (self.stored.size == 4) - int(os.environ.get("LESS", 0))


class Stored(NamedTuple):
    """The parts of a step buffer."""

    header: Tensor
    dt: Tensor
    x: Tensor
    B: Tensor
    max_tokens: int


class BufferedStepArguments(NamedTuple):
    state: Tensor
    stored: Stored
    x: Tensor  # (batch, token, head, channel)
    B: Tensor
    C: Tensor
    D: Tensor
    z: Tensor
    y: Tensor
    indices: Tensor
    accepted: Tensor
    dt_params: DtParams
    tokens: int  # 0 to flush
    ahead: int  # each block asks L2 for the memory of the block this many later
    pool: int
    nheads: int
    heads_per_group: int
    headdim: int
    dstate: int
