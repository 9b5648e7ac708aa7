"""The kernels' variants and parameters. No Numba here."""

from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.dsl.language import Count, Kernel
from ssdnumba.dsl.tiles.sizes import WARP
from ssdnumba.dsl.tiles.tensor import Sequences, Tensor, Vector


@dataclass(frozen=True)
class Conv(Kernel):
    """A warp walks along a run of one sequence's tokens, with a vector of channels in each lane."""

    vector: Vector
    width: int
    plain: bool  # there are no marks and no mask, and in the backward no gradients of states

    threads = 4 * WARP
    # Tokens whose loads are in flight together. With 8 the forward is slower, and NVVM does not unroll the backward.
    batch = 4

    @property
    def batch_words(self) -> Count:
        return Count(self.batch * self.vector.words)

    @property
    def window_values(self) -> Count:
        return Count((self.width - 1) * self.vector.count)

    @property
    def weight_values(self) -> Count:
        """Each tap's, then the bias."""
        return Count((self.width + 1) * self.vector.count)


@dataclass(frozen=True)
class ConvForward(Conv):
    starts_early: bool = False

    entry = "ssdnumba.ops.conv1d.kernels.forward:conv1d_forward"
    blocks_per_sm = 5


@dataclass(frozen=True)
class ConvBackward(Conv):
    entry = "ssdnumba.ops.conv1d.kernels.backward:conv1d_backward"

    @property
    def blocks_per_sm(self) -> int:
        return 3 if self.plain or self.vector.words <= 2 else 2

    @property
    def is_tight(self) -> bool:
        return not self.plain and self.vector.words == 2


class ConvInputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor
    initial: Tensor
    marks: Tensor  # of documents and padding
    mask: Tensor
    sequences: Sequences
    weights_are_vectors: int  # weight and bias are dense, aligned and of x's type
    silu: int
    channels: int
    initial_length: int
    final_length: int
    run_length: int
    runs: int
    warps_per_run: int


class ForwardArguments(NamedTuple):
    inputs: ConvInputs
    y: Tensor
    final: Tensor
    live: Tensor  # (batch, token), float32: gets 0 for padding and else 1
    checkpoint_offsets: Tensor
    checkpoint_rows: Tensor


class BackwardArguments(NamedTuple):
    inputs: ConvInputs
    dy: Tensor
    dfinal: Tensor
    dx: Tensor
    dinitial: Tensor
    dweight: Tensor  # each run's share, in float32: (run, channel, tap)
    dbias: Tensor


@dataclass(frozen=True)
class ConvStep(Kernel):
    width: int
    starts_early: bool = False

    entry = "ssdnumba.ops.conv1d.kernels.step:conv1d_step"
    threads = 256
    blocks_per_sm = 4

    @property
    def taps(self) -> Count:
        return Count(self.width)


@dataclass(frozen=True)
class ConvDrafts(ConvStep):
    entry = "ssdnumba.ops.conv1d.kernels.drafts:conv1d_drafts"


class StepArguments(NamedTuple):
    state: Tensor
    x: Tensor
    weight: Tensor
    bias: Tensor
    y: Tensor
    live: Tensor
    indices: Tensor
    pool: int
    silu: int
    channels: int
    length: int


class DraftsArguments(NamedTuple):
    step: StepArguments  # with a token axis after the batch in x, y and live
    tokens: int
    undo: Tensor  # (row, token, channel): the inputs that the last step pushed out of the state
    pending: Tensor  # (row,), int32: that step's tokens
    accepted: Tensor
    max_tokens: int
