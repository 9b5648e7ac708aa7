"""The kernel's parameters. No Numba here."""

from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.dsl.language import Count, Kernel
from ssdnumba.dsl.tiles.tensor import Tensor


@dataclass(frozen=True)
class CopyRows(Kernel):
    entry = "ssdnumba.ops.pool.kernels.copy_rows:copy_rows"
    threads = 256
    blocks_per_sm = 4
    is_tight = True
    values = Count(8)  # in each thread


class Rows(NamedTuple):
    tensor: Tensor  # a row has three axes
    indices: Tensor  # absent: entry i is row i
    pool: int


class CopyRowsArguments(NamedTuple):
    source: Rows
    target: Rows
    only_where: Tensor  # indices into the target's pool. An entry that is padding here is not copied
    size: int  # of a row
    last_axes: tuple[int, int]
    blocks_each: int
