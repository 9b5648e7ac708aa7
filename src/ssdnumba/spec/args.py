"""The tensors of an operation."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Arg:
    """A float tensor.

    `axes` names its axes, as in "batch nheads | batch nheads headdim". The first tensor with an axis
    gives its size, and "..." stands for any leading axes. `like` names a tensor of the same shape instead.
    The axis "tokens" is in all the tensors that may have it, or in none.
    """

    name: str
    axes: str = ""
    like: str = ""
    optional: bool = False
    rows: tuple[str, ...] = ()  # it is a pool of any number of rows if one of these is given. The first counts
    written: bool = False
    autocast: bool = False  # whether mixed precision rounds it, as it does a matrix product's operands
    needs: tuple[str, ...] = ()  # the tensors that must be given with it
    excludes: tuple[str, ...] = ()  # those that must not


@dataclass(frozen=True)
class Indices(Arg):
    """Rows of a pool. They are integers, and may be on the host."""

    optional: bool = True


@dataclass(frozen=True)
class Offsets(Indices):
    """The bounds of sequences that are packed along the axis `seqlen`."""


@dataclass(frozen=True)
class Sources(Indices):
    """The rows that are read of the tensor `pool`. They may repeat."""

    pool: str = ""
    in_place: bool = False  # whether they are read while other rows are written


@dataclass(frozen=True)
class Labels(Indices):
    """An integer for each token."""


@dataclass(frozen=True)
class Output(Arg):
    """It is allocated unless the caller gives it. It is absent if it is `like` a tensor that is."""

    optional: bool = True
    written: bool = True
    dtype: Literal["same", "accumulation", "float32"] = "same"  # after that of `like`, or of the leading tensor
    dtype_from: tuple[str, ...] = ()  # options and tensors that decide it instead. The first that is given counts
    any_float: bool = False  # whether the caller's may have another dtype
    may_be: str = ""  # the input that it may overwrite row for row, with no copy
    flag: str = ""  # the option that asks for it


@dataclass(frozen=True)
class Kept(Output):
    """What a call keeps for later ones, in a layout of its own. The operation gives its size."""


def gradient_name(name: str) -> str:
    return "dy" if name == "out" else f"d{name}"


def gradients_of(names: Iterable[str]) -> tuple[Output, ...]:
    return tuple(Output(gradient_name(name), like=name) for name in names)
