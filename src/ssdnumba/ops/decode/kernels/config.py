"""The kernels' variants and parameters. No Numba here."""

from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.dsl.language import F32, Count, Element, Kernel, Pointer, device
from ssdnumba.dsl.tiles.sizes import TILE, WARP, WARPGROUP
from ssdnumba.dsl.tiles.tensor import DtParams, Tensor
from ssdnumba.ops.decode.spec import CAPACITY, MAX_TOKENS

PASS_COLUMNS = 2 * TILE  # of the state, that a block holds at a time for 64 channels
SHARED_SLOTS = CAPACITY + MAX_TOKENS  # the buffer's, and the new tokens when those are folded
SUMS_PITCH = 4 * (TILE + 4)  # bytes for a token's S C


@dataclass(frozen=True)
class Decode(Kernel):
    state: Element
    vectors: bool  # the state moves 16 bytes at a time, and A is the same along dstate
    starts_early: bool = False  # it can from sm_90 on

    entry = "ssdnumba.ops.decode.kernels.decode_step:decode_step"
    threads = 128
    rows = 8  # of the state, in each thread
    has_log_decay = False

    @property
    def blocks_per_sm(self) -> int:
        return 4

    @property
    def width(self) -> Count:
        """Consecutive values of a row in each thread."""
        return Count(16 // self.state.size if self.vectors else 1)


@dataclass(frozen=True)
class DecodeWithDecay(Decode):
    """A kernel of its own, since asking for `log_decay` at run time costs every step up to 6%."""

    has_log_decay = True


class States(NamedTuple):
    tensor: Tensor  # (row, head, channel, dstate)
    indices: Tensor
    pool: int
    headdim: int
    dstate: int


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
class LayerStep(Decode):
    """Its time is mostly the latency of its instructions, so it knows its dtypes and loops at compile time."""

    element: Element = F32  # of all but the state and what each head has one of
    taps: int = 4
    passes: int = 1
    has_buffer: bool = False  # whose tokens it first folds into the state

    entry = "ssdnumba.ops.decode.kernels.layer_step:layer_step"
    threads = 2 * PASS_COLUMNS  # one for each column of B and of C
    most_columns = 2 * PASS_COLUMNS
    sums_bytes = 4 * WARP
    shared_bytes = sums_bytes + 2 * 4 * most_columns
    blocks_per_sm = 2

    @property
    def window(self) -> Count:
        return Count(self.taps)


class Convolution(NamedTuple):
    """What gives one token's convolution."""

    state: Tensor  # (row, channel, place)
    x: Tensor  # (batch, channel)
    weight: Tensor
    bias: Tensor
    silu: int
    length: int  # of the state


class Stored(NamedTuple):
    """The parts of a step buffer."""

    header: Tensor
    dt: Tensor
    x: Tensor
    B: Tensor
    max_tokens: int

    @device
    def in_ring(self, place: int) -> int:
        """Of B, for a place that has gone round at most once."""
        size = CAPACITY + self.max_tokens
        return place - size if place >= size else place


class LayerStepArguments(NamedTuple):
    states: States
    convolution: Convolution
    dt_params: DtParams  # with dt as (batch, head)
    D: Tensor
    z: Tensor  # (batch, channel)
    norm_weight: Tensor
    y: Tensor
    values: Tensor  # letters, as (batch, pair of channels): y but for the norm's scale
    squares: Tensor  # letters, as (team, worker): what the scale comes from
    eps: float
    share: float  # of one channel in the norm's mean
    A_is_log: int
    norm_before_gate: int
    lane_bits: int
    ngroups: int
    group_channels: int  # of x, in one group of B
    workers_per_group: int
    groups_per_team: int
    teams_per_row: int
    stored: Stored


@dataclass(frozen=True)
class BufferedStep(Kernel):
    """A block takes one head tile of one row."""

    state: Element
    vectors: bool  # the state moves 16 bytes at a time
    stored: Element  # the buffer's, and that of x and B
    C: Element  # the same, or float32
    wide: bool  # the state has more columns than one pass takes
    starts_early: bool = False

    entry = "ssdnumba.ops.decode.kernels.buffered_step:buffered_step"
    threads = WARPGROUP

    @property
    def packs_state(self) -> bool:
        """Whether a register holds two of its values."""
        return self.vectors and self.state.size == 2

    @property
    def held(self) -> Element:
        """The type of the state in the registers."""
        return self.state if self.packs_state else F32

    @property
    def width(self) -> int:
        """Neighbours in a row of the state that one thread holds."""
        return 8 if self.packs_state else 4

    @property
    def state_words(self) -> Count:
        return Count(TILE * PASS_COLUMNS // WARPGROUP * 4 // self.width)

    @property
    def B_pitch(self) -> int:
        """Bytes in a shared row. The padding spreads the products' reads over the banks."""
        return PASS_COLUMNS * self.stored.size + 64

    @property
    def C_pitch(self) -> int:
        return PASS_COLUMNS * self.C.size + 64

    @property
    def x_pitch(self) -> int:
        return TILE * self.stored.size + 16

    @property
    def shared_bytes(self) -> int:
        return SHARED_SLOTS * (self.B_pitch + self.x_pitch) + MAX_TOKENS * (
            self.C_pitch + SUMS_PITCH + 8 * CAPACITY + 4
        )

    @property
    def blocks_per_sm(self) -> int:
        """The time is that of waiting for memory, so more is better."""
        if self.wide or not self.vectors:
            return 2 + self.packs_state
        return (7 if self.packs_state else 4) - (self.C.size == 4)


class BufferedStepArguments(NamedTuple):
    state: Tensor
    stored: Stored
    x: Tensor  # (batch, token, head, channel). It, B and C are aligned and dense along their last axis
    B: Tensor
    C: Tensor
    D: Tensor
    z: Tensor
    y: Tensor
    indices: Tensor
    accepted: Tensor
    dt_params: DtParams
    tokens: int  # 0 to flush
    pool: int
    nheads: int
    heads_per_group: int
    headdim: int
    dstate: int
    drafts: int  # the tokens that a later call may take back: all or none


@dataclass(frozen=True)
class EmptyRows(Kernel):
    starts_early: bool = False

    entry = "ssdnumba.ops.decode.kernels.headers:empty_rows"
    threads = WARP


class EmptyRowsArguments(NamedTuple):
    headers: Tensor  # (row, head tile)
    lists: tuple[Tensor, Tensor, Tensor]  # of rows. A block takes one entry of them
    to_fold: Pointer  # int32, one for each of the first `kept` entries
    length: int  # of a list
    kept: int
    pool: int
    head_tiles: int


@dataclass(frozen=True)
class AcceptDrafts(Kernel):
    starts_early: bool = False

    entry = "ssdnumba.ops.decode.kernels.headers:accept_drafts"
    threads = WARPGROUP


class AcceptDraftsArguments(NamedTuple):
    headers: Tensor
    indices: Tensor
    accepted: Tensor
    pool: int
    head_tiles: int
