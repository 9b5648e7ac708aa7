"""The kernels' variants and parameters. No Numba here."""

from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.dsl.language import F32, Count, Kernel
from ssdnumba.dsl.tiles.sizes import WARP
from ssdnumba.dsl.tiles.tensor import Tensor, Vector

MOST_THREADS = 16 * WARP
NO_GATE, GATE_FIRST, NORM_FIRST, RESIDUAL = range(4)  # what z is for. A residual is added to x


@dataclass(frozen=True)
class Norm(Kernel):
    """A block takes one group of a row at a time, and keeps it in registers. It has as many warps as that needs."""

    vector: Vector
    gate: int
    biased: bool
    split: bool  # a group may have several parts

    shared_bytes = 2 * 8 * WARP  # two floats for each warp, for two rows in turn

    @property
    def values(self) -> Count:
        """In each thread."""
        return Count(4 if self.vector.count == 1 else 8 if self.split else 16)

    @property
    def vectors(self) -> int:
        return self.values.count // self.vector.count

    @property
    def words(self) -> Count:
        return Count(self.vectors * (self.wide_vector if self.mixes_types else self.vector).words)

    @property
    def mixes_types(self) -> bool:
        """Whether each tensor may also be in float32, as a residual stream often is."""
        return self.gate == RESIDUAL and self.vector.element != F32

    @property
    def wide_vector(self) -> Vector:
        return Vector(F32, self.vector.count)

    @property
    def recomputes_addresses(self) -> bool:
        """Where keeping them would spill on some GPU."""
        raise NotImplementedError


@dataclass(frozen=True)
class NormForward(Norm):
    starts_early: bool = False

    entry = "ssdnumba.ops.rmsnorm.kernels.forward:rmsnorm_forward"
    threads = MOST_THREADS

    @property
    def blocks_per_sm(self) -> int:
        """So that the blocks of wide groups share an SM."""
        return 1 if self.split or self.gate == RESIDUAL else 2

    @property
    def is_tight(self) -> bool:
        return self.gate == NORM_FIRST and not self.split

    @property
    def recomputes_addresses(self) -> bool:
        return self.gate == NORM_FIRST


@dataclass(frozen=True)
class NormBackward(Norm):
    entry = "ssdnumba.ops.rmsnorm.kernels.backward:rmsnorm_backward"

    @property
    def threads(self) -> int:
        """It only caps the registers. Two blocks then fit for 5,120 channels. The other variants would spill."""
        return MOST_THREADS if self.split or self.gate in (NORM_FIRST, RESIDUAL) else 20 * WARP

    @property
    def recomputes_addresses(self) -> bool:
        return self.split or self.gate != NORM_FIRST


class NormInputs(NamedTuple):
    x: Tensor  # (outer, inner, channel)
    z: Tensor  # or the residual, and in the backward the gradient of the total
    weight: Tensor  # without it the backward is that of the gate alone
    bias: Tensor
    live: Tensor  # (outer, inner), float32: a row that has 0 is padding, and is not read
    eps: float
    parameters_are_vectors: int  # the weight and the bias are dense and aligned, in x's type or float32
    inner: int
    runs_in_a_line: int  # of `inner` rows
    rows_per_block: int
    group_size: int
    groups: int
    parts: int  # of a group that is too large for one block. Each block sums all of them, and writes one


class ForwardArguments(NamedTuple):
    inputs: NormInputs
    y: Tensor
    total: Tensor
    rounded_total: Tensor


class BackwardArguments(NamedTuple):
    inputs: NormInputs
    dy: Tensor
    dx: Tensor
    dz: Tensor
    dweight: Tensor  # each block's share, in float32: (run of rows, channel)
    dbias: Tensor
