"""A tensor inside a plan: a strided window of a named buffer."""

import math
from dataclasses import dataclass, replace

from ssdnumba.dsl.language import ELEMENTS, Address
from ssdnumba.dsl.tiles.tensor import ABSENT, Tensor
from ssdnumba.dtypes import DType
from ssdnumba.layout import ALIGNMENT, Layout


@dataclass(frozen=True)
class Operand:
    address: Address
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: DType
    misalignment: int = 0

    @classmethod
    def of(cls, name: str, layout: Layout) -> "Operand":
        return cls(Address(name), layout.shape, layout.strides, layout.dtype, layout.misalignment)

    def layout_on(self, device: int) -> Layout:
        return Layout(self.shape, self.strides, self.dtype, device, self.misalignment, True)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def byte_strides(self) -> tuple[int, ...]:
        """0 for an axis of one element, which makes it broadcast."""
        return tuple(
            0 if size == 1 else stride * self.dtype.itemsize
            for size, stride in zip(self.shape, self.strides, strict=True)
        )

    def permuted(self, *axes: int) -> "Operand":
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def with_rank(self, rank: int) -> "Operand":
        """With leading axes of one element."""
        extra = rank - len(self.shape)
        return replace(self, shape=(1,) * extra + self.shape, strides=(0,) * extra + self.strides)

    def indexed(self, index: int) -> "Operand":
        offset = index * self.byte_strides[0]
        misalignment = (self.misalignment + offset) % ALIGNMENT
        return Operand(self.address.moved(offset), self.shape[1:], self.strides[1:], self.dtype, misalignment)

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
        others = [stride for other, stride in enumerate(self.byte_strides) if other != axis]
        dense = self.strides[axis] == 1 or self.shape[axis] == 1
        return dense and all(offset % alignment == 0 for offset in (self.misalignment, *others))


Operands = dict[str, Operand]


def tensor_of(operand: Operand | None) -> Tensor:
    """As a kernel's parameter."""
    if operand is None:
        return ABSENT
    first, second, third, fourth = (*operand.byte_strides, 0, 0, 0, 0)[:4]
    code = ELEMENTS[operand.dtype].code if operand.dtype in ELEMENTS else operand.dtype.itemsize
    return Tensor(operand.address, code, (first, second, third, fourth))
