"""The variants and parameters of the kernels that are the same on every GPU. No Numba here."""

from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.kernels.arguments import Carry, KeyWork, Sequences
from ssdnumba.runtime.language import Count, Element, Kernel, Long, Pointer
from ssdnumba.tiles.sizes import TILE, WARP
from ssdnumba.tiles.tensor import Steps, Tensor

REPACK_PITCH = TILE + 1  # words in a row of the tile; the odd one keeps a column in distinct banks


@dataclass(frozen=True)
class Repack(Kernel):
    source: Element
    target: Element

    entry = "ssdnumba.kernels.repack:repack"
    threads = 128
    shared_bytes = 4 * TILE * REPACK_PITCH
    blocks_per_sm = 10  # it is bound by the loads in flight


class Plane(NamedTuple):
    """One side of a copy: three outer axes, and two that are cut into tiles. Lanes run along `fast`."""

    outer: Tensor
    slow_stride: Long
    fast_stride: Long
    slow_size: int
    fast_size: int


class RepackArguments(NamedTuple):
    source: Plane
    target: Plane
    transposes: int  # whether the target's fast axis is the source's slow one
    outer_sizes: tuple[int, int]  # of the second and third outer axes


@dataclass(frozen=True)
class Cumsum(Kernel):
    entry = "ssdnumba.kernels.cumsum:cumsum"
    threads = 128
    blocks_per_sm = 4
    lane_values = 4
    warp_values = WARP * lane_values


class CumsumArguments(NamedTuple):
    source: Tensor  # three axes of rows, then the values
    target: Tensor  # absent in the launch that only totals the segments
    totals: Pointer  # float64, (row, segment)
    row_sizes: tuple[int, int]  # of the second and third axes
    rows: int
    length: int
    segments: int
    segment_length: int


@dataclass(frozen=True)
class Combine(Kernel):
    entry = "ssdnumba.kernels.combine:combine"
    starts_early = True
    threads = 256
    block_values = 4 * threads


class CombineArguments(NamedTuple):
    carry: Carry
    slots: int
    strips: int
    blocks_per_strip: int


@dataclass(frozen=True)
class Ungate(Kernel):
    entry = "ssdnumba.kernels.ungate:ungate"
    threads = 256
    blocks_per_sm = 4
    block_values = 4 * threads


class UngateArguments(NamedTuple):
    dy: Tensor
    z: Tensor
    g: Tensor  # y before the gate, which becomes its gradient
    dz: Tensor
    sequences: Sequences
    headdim: int
    row_values: int  # of one token


@dataclass(frozen=True)
class StepGradients(Kernel):
    entry = "ssdnumba.kernels.step_gradients:step_gradients"
    heads = 8
    threads = heads * WARP
    pitch = 4 * (4 * WARP + 4)  # bytes for a head's tokens; the padding keeps the heads in distinct banks
    shared_bytes = heads * pitch
    blocks_per_sm = 3


class StepGradientArguments(NamedTuple):
    work: KeyWork
    nheads: int
    ddt: Tensor
    # Each span's float32 share of these gradients: (span, head), and for D (span, head, channel or 1).
    dA: Tensor
    dbias: Tensor
    dD: Tensor


@dataclass(frozen=True)
class AddRows(Kernel):
    entry = "ssdnumba.kernels.add_rows:add_rows"
    threads = 512
    shared_bytes = 4 * threads
    blocks_per_sm = 2


class RowSum(NamedTuple):
    source: Pointer  # float32 (rows, columns)
    target: Tensor  # (columns,)
    columns: int


class AddRowsArguments(NamedTuple):
    sums: tuple[RowSum, RowSum, RowSum]  # a launch costs more than the work, so they share one
    blocks_each: int
    rows: int
    ways: int  # threads that share a column: a power of two


@dataclass(frozen=True)
class SumLogDecays(Kernel):
    entry = "ssdnumba.kernels.slices:sum_log_decays"
    threads = 512
    shared_bytes = 4 * threads
    blocks_per_sm = 2
    tokens = 256  # that a block takes, for 32 heads


class SumLogDecaysArguments(NamedTuple):
    steps: Steps
    sums: Tensor  # (run of tokens, batch, head), float32
    batch: int
    seqlen: int
    nheads: int


@dataclass(frozen=True)
class JoinSlices(Kernel):
    entry = "ssdnumba.kernels.slices:join_slices"
    threads = 256
    blocks_per_sm = 4
    block_values = 4 * threads


class JoinSlicesArguments(NamedTuple):
    """All in float32. A chain is one head of one sequence."""

    added: Tensor  # (slice, chain, value)
    logs: Tensor  # (slice, chain)
    start: Tensor  # (chain, value), or absent
    joined: Tensor
    slices: int
    values: int


@dataclass(frozen=True)
class Decode(Kernel):
    state: Element
    vectors: bool  # the state moves 16 bytes at a time, and A is the same along dstate
    starts_early: bool = False  # it can from sm_90 on

    entry = "ssdnumba.kernels.decode:decode_step"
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
    steps: Steps  # with dt as (batch, head, channel), and A as (head, channel, dstate)
    pool: int
    nheads: int
    heads_per_group: int
    headdim: int
    dstate: int
    keys_in_pairs: int  # whether a word of B or C holds two neighbours
    lane_bits: int  # 2**lane_bits lanes share a row: from `rows` to 32
    warps_per_head: int
    warps: int
