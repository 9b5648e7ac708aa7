"""The variants and parameters of the kernels that are the same on every GPU. No Numba here."""

from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.kernels.arguments import Carry
from ssdnumba.runtime.language import Element, Kernel, Long, Pointer
from ssdnumba.tiles.sizes import TILE, WARP
from ssdnumba.tiles.tensor import Tensor

REPACK_PITCH = TILE + 1  # words in a row of the tile; the odd one keeps a column in distinct banks


@dataclass(frozen=True)
class Repack(Kernel):
    source: Element
    target: Element

    entry = "ssdnumba.kernels.repack:repack"
    threads = 256
    shared_bytes = 4 * TILE * REPACK_PITCH
    blocks_per_sm = 6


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
