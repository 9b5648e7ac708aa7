"""The variants and parameters of the kernels that any plan may use. No Numba here."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.dsl.language import Element, Kernel, Long, Pointer
from ssdnumba.dsl.tiles.sizes import TILE
from ssdnumba.dsl.tiles.tensor import Tensor, Vector

REPACK_PITCH = TILE + 1  # words in a row of the tile; the odd one keeps a column in distinct banks


@dataclass(frozen=True)
class Repack(Kernel):
    source: Element
    target: Element

    entry = "ssdnumba.plan.kernels.repack:repack"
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
class AddRows(Kernel):
    starts_early: bool = False

    entry = "ssdnumba.plan.kernels.add_rows:add_rows"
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


# A token's mark. As a log decay, either forgets the state. A token that continues a document has 0.
DOCUMENT_START, PADDING_MARK = -1000.0, -math.inf


@dataclass(frozen=True)
class MarkDocuments(Kernel):
    starts_early: bool = False

    entry = "ssdnumba.plan.kernels.documents:mark_documents"
    threads = 256
    blocks_per_sm = 4


class MarkDocumentsArguments(NamedTuple):
    seq_idx: Tensor
    marks: Pointer  # (token of the batch,), float32
    starts: Pointer  # a bit for each of those tokens: it begins a row, a document or a run of padding
    seqlen: int
    tokens: int


@dataclass(frozen=True)
class CopyWithoutPadding(Kernel):
    """A warp takes one token."""

    vector: Vector

    entry = "ssdnumba.plan.kernels.documents:copy_without_padding"
    threads = 256
    blocks_per_sm = 8


class CopyWithoutPaddingArguments(NamedTuple):
    source: Tensor  # (batch, token, head, vector)
    target: Tensor
    marks: Pointer
    seqlen: int
    tokens: int
    heads: int
    vectors: int  # in a head
    takes_marks: int
