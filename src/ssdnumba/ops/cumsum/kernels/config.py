"""The kernel's sizes and parameters. No Numba here."""

from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.dsl.language import Kernel, Pointer
from ssdnumba.dsl.tiles.sizes import WARP
from ssdnumba.dsl.tiles.tensor import Tensor


@dataclass(frozen=True)
class Cumsum(Kernel):
    entry = "ssdnumba.ops.cumsum.kernels.cumsum:cumsum"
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
