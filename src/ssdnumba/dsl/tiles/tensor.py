"""Tensors in global memory, as kernels receive them. The host fills them in without Numba."""

from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.dsl.language import F32, Count, Element, Long, Pointer, Static, device, widen


class Tensor(NamedTuple):
    """Up to four axes with any strides. The dtype is a run-time value, so it costs no variants."""

    address: Pointer  # 0 when the tensor is absent
    dtype: int  # an `Element.code`, or the size of an integer
    strides: tuple[Long, Long, Long, Long]  # in bytes

    @device
    def present(self) -> bool:
        return self.address != 0

    @device
    def at(self, i: int, j: int, k: int, m: int) -> Pointer:
        strides = self.strides
        return self.address + i * strides[0] + j * strides[1] + k * strides[2] + m * strides[3]

    @device
    def typed(self, element: Element) -> "Tensor":
        """With a dtype that the compiler knows."""
        return Tensor(self.address, element.code, self.strides)


ABSENT = Tensor(0, 0, (0, 0, 0, 0))


@dataclass(frozen=True)
class Vector(Static):
    """Neighbours that a thread moves with one access, of 8 or 16 bytes."""

    element: Element
    count: int

    in_long_rows = True  # other threads are about to ask for the rest of 256 bytes

    @property
    def words(self) -> int:
        return self.count * self.element.size // 4

    @property
    def values(self) -> Count:
        return Count(self.count)


@dataclass(frozen=True)
class VectorOfShortRow(Vector):
    in_long_rows = False


SCALAR = Vector(F32, 1)  # one element, of whatever dtype and stride its tensor has


class Matrix(NamedTuple):
    """A window of a tensor. What lies beyond `rows` and `columns` reads as zero and is not written."""

    address: Pointer
    dtype: int
    row_stride: Long
    column_stride: Long
    rows: int
    columns: int

    @device
    def at(self, row: int, column: int) -> Pointer:
        return self.address + row * self.row_stride + column * self.column_stride

    @device
    def holds(self, row: int, column: int) -> bool:
        return row < self.rows and column < self.columns

    @device
    def aligned(self, dtype: int, size: int, alignment: int) -> bool:
        """Whether rows are dense runs of that dtype and start at multiples of `alignment` bytes."""
        starts = (self.address | self.row_stride) & (alignment - 1)
        return self.dtype == dtype and self.column_stride == size and starts == 0

    @device
    def from_column(self, column: int) -> "Matrix":
        address, columns = self.at(0, column), self.columns - column
        return Matrix(address, self.dtype, self.row_stride, self.column_stride, self.rows, columns)


@device
def tokens_of(tensor: Tensor, batch: int, token: int, count: int, head: int, width: int) -> Matrix:
    """Some tokens of one head or group, as (token, channel)."""
    return Matrix(tensor.at(batch, token, head, 0), tensor.dtype, tensor.strides[1], tensor.strides[3], count, width)


@device
def row_of(tensor: Tensor, address: Pointer, stride: Long, columns: int) -> Matrix:
    """It is empty if the tensor is absent."""
    return Matrix(address, tensor.dtype, widen(0), stride, int(tensor.present()), columns)


@device
def vector_of(tensor: Tensor, row: int, head: int, width: int) -> Matrix:
    """Of a (row, head, channel) tensor."""
    return row_of(tensor, tensor.at(row, head, 0, 0), tensor.strides[2], width)


class Sequences(NamedTuple):
    """Where each sequence's tokens and states lie."""

    total: int
    tokens: int  # in one batch row
    offsets: Tensor  # absent unless the sequences are packed into one row
    initial_rows: Tensor  # absent: sequence i reads row i
    final_rows: Tensor
    initial_pool: int  # rows of the initial state; 0 when there is none
    final_pool: int

    @device
    def packed(self) -> bool:
        return self.offsets.present()


class DtParams(NamedTuple):
    """What gives each token its step size and its decay."""

    dt: Tensor  # (batch, token, head)
    A: Tensor
    bias: Tensor
    log_decay: Tensor  # like dt, and added to dt A. In the backward it has the marks of documents too
    softplus: int
    lower: float
    upper: float
