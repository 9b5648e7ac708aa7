"""The kernels' variants and parameters. No Numba here."""

from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.dsl.language import Count, Kernel
from ssdnumba.dsl.tiles.sizes import WARP
from ssdnumba.dsl.tiles.tensor import Tensor, Vector

NO_GATE, GATE_FIRST, NORM_FIRST = range(3)


@dataclass(frozen=True)
class Norm(Kernel):
    """A block takes one group of one row at a time, and keeps it in registers. It has as many warps as that needs."""

    vector: Vector
    gate: int
    biased: bool

    threads = 16 * WARP
    shared_bytes = 2 * 8 * WARP  # two floats for each warp, for two rows in turn

    @property
    def values(self) -> Count:
        """In each thread."""
        return Count(4 if self.vector.count == 1 else 16 if self.vector.count == 8 and not self.biased else 8)

    @property
    def vectors(self) -> int:
        return self.values.count // self.vector.count

    @property
    def words(self) -> Count:
        return Count(self.vectors * self.vector.words)


@dataclass(frozen=True)
class NormForward(Norm):
    starts_early: bool = False

    entry = "ssdnumba.ops.rmsnorm.kernels.forward:rmsnorm_forward"


@dataclass(frozen=True)
class NormBackward(Norm):
    entry = "ssdnumba.ops.rmsnorm.kernels.backward:rmsnorm_backward"


class NormInputs(NamedTuple):
    x: Tensor  # (outer, inner, channel)
    z: Tensor
    weight: Tensor  # without it the backward is that of the gate alone
    bias: Tensor
    live: Tensor  # (outer, inner), float32: a row that has 0 is padding, and is not read
    eps: float
    inner: int
    rows: int
    rows_per_block: int
    group_size: int
    groups: int
    parts: int  # of a group that is too large for one block. Each block sums all of them, and writes one


class ForwardArguments(NamedTuple):
    inputs: NormInputs
    y: Tensor


class BackwardArguments(NamedTuple):
    inputs: NormInputs
    dy: Tensor
    dx: Tensor
    dz: Tensor
    dweight: Tensor  # each block's share, in float32: (run of rows, channel)
    dbias: Tensor
