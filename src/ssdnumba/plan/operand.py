"""A tensor inside a plan: a strided window of a named buffer."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ssdnumba.dsl.language import ELEMENTS, Address
from ssdnumba.dsl.tiles.tensor import ABSENT, SCALAR, Tensor, Vector
from ssdnumba.dtypes import INTEGERS, DType
from ssdnumba.layout import ALIGNMENT, Layout, dense_strides


@dataclass(slots=True)  # never changed, but a frozen one takes three times as long to make
class Operand:
    address: Address
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: DType
    misalignment: int = 0
    byte_strides: list[int] = field(init=False)  # 0 for an axis of one element, which makes it broadcast

    def __post_init__(self) -> None:
        self.byte_strides, itemsize = [], self.dtype.itemsize
        for axis, stride in enumerate(self.strides):
            self.byte_strides.append(0 if self.shape[axis] == 1 else stride * itemsize)

    @classmethod
    def of(cls, name: str, layout: Layout) -> "Operand":
        return cls(Address(name), layout.shape, layout.strides, layout.dtype, layout.misalignment)

    def layout_on(self, device: int) -> Layout:
        return Layout(self.shape, self.strides, self.dtype, device, self.misalignment, True)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def permuted(self, *axes: int) -> "Operand":
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def with_rank(self, rank: int) -> "Operand":
        """With leading axes of one element."""
        extra = rank - len(self.shape)
        return replace(self, shape=(1,) * extra + self.shape, strides=(0,) * extra + self.strides)

    def with_token_axis(self) -> "Operand":
        """Of one element, after the batch."""
        return self.unflattened(self.shape[0], 1, axis=0)

    def without_axis(self, axis: int) -> "Operand":
        """Of one element."""
        return self.permuted(*(other for other in range(len(self.shape)) if other != axis))

    def indexed(self, index: int) -> "Operand":
        offset = index * self.byte_strides[0]
        misalignment = (self.misalignment + offset) % ALIGNMENT
        return Operand(self.address.moved(offset), self.shape[1:], self.strides[1:], self.dtype, misalignment)

    def split(self, *sizes: int, axis: int = -1) -> list["Operand"]:
        parts, offset, shape = [], 0, list(self.shape)
        for size in sizes:
            shape[axis], misalignment = size, (self.misalignment + offset) % ALIGNMENT
            parts.append(Operand(self.address.moved(offset), tuple(shape), self.strides, self.dtype, misalignment))
            offset += size * self.strides[axis] * self.dtype.itemsize
        return parts

    def unflattened(self, outer: int, inner: int, axis: int = -1) -> "Operand":
        """With that axis as two."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = inner
        shape.insert(axis, outer)
        strides.insert(axis, inner * self.strides[axis])
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    @property
    def is_dense(self) -> bool:
        return self.byte_strides == replace(self, strides=dense_strides(self.shape)).byte_strides

    def flipped(self) -> "Operand":
        """With the first axis in reverse."""
        last = self.indexed(self.shape[0] - 1)
        return replace(last, shape=self.shape, strides=(-self.strides[0], *last.strides))

    def merged(self, axis: int) -> "Operand | None":
        """With `axis` and the next as one, if the strides allow it."""
        (outer, inner), (outer_stride, inner_stride) = self.shape[axis : axis + 2], self.strides[axis : axis + 2]
        if outer > 1 and inner > 1 and outer_stride != inner * inner_stride:
            return None
        stride = inner_stride if inner > 1 else outer_stride
        shape = (*self.shape[:axis], outer * inner, *self.shape[axis + 2 :])
        return replace(self, shape=shape, strides=(*self.strides[:axis], stride, *self.strides[axis + 2 :]))

    def is_vectorisable(self, axis: int, alignment: int = ALIGNMENT) -> bool:
        """Whether `axis` is dense and every line along it starts at a multiple of `alignment` bytes."""
        others = self.byte_strides[:axis] + self.byte_strides[axis + 1 :]
        return (self.strides[axis] == 1 or self.shape[axis] == 1) and math.gcd(
            self.misalignment, *others
        ) % alignment == 0


Operands = dict[str, Operand]
_CODES = {dtype: dtype.itemsize for dtype in INTEGERS} | {dtype: element.code for dtype, element in ELEMENTS.items()}


def dtypes_of(operands: Operands) -> dict[str, DType]:
    return {name: operand.dtype for name, operand in operands.items()}


def tensor_of(operand: Operand | None) -> Tensor:
    """As a kernel's parameter."""
    if operand is None:
        return ABSENT
    strides: Any = (*operand.byte_strides, 0, 0, 0, 0)[:4]
    return Tensor(operand.address, _CODES[operand.dtype], strides)


def with_fewer_axes(operands: Operands) -> Operands:
    """Tensors of one shape, with their leading axes merged wherever the strides of all allow it."""
    for axis in reversed(range(len(next(iter(operands.values())).shape) - 2)):
        merged = {name: each for name, operand in operands.items() if (each := operand.merged(axis))}
        operands = merged if len(merged) == len(operands) else operands
    return operands


def common_vector(operands: Iterable[Operand], count: int, run: int) -> Vector:
    """`count` neighbours along the last axis, if all these tensors can move them so in runs of `run`."""
    first, *others = operands
    size = count * first.dtype.itemsize
    fits = all(
        each.dtype == first.dtype and each.is_vectorisable(len(each.shape) - 1, size) for each in (first, *others)
    )
    return Vector(ELEMENTS[first.dtype], count) if fits and run % count == 0 else SCALAR
