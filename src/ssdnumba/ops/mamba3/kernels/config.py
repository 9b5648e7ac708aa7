"""The kernels' variants and parameters. No Numba here.

With l = sigmoid(trap), a token's x k^T enters its own state with the weight l dt, its `own_dt`, and the next token adds
(1 - l) dt of its own to that. The scan takes the sum as dt.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.dsl.language import Count, Element, Kernel
from ssdnumba.dsl.tiles.phases import RUN, Phases
from ssdnumba.dsl.tiles.sizes import CHUNK, WARP, WARPGROUP
from ssdnumba.dsl.tiles.tensor import Sequences, Tensor, Vector


class Dims(NamedTuple):
    nheads: int
    heads_per_group: int
    headdim: int
    dstate: int
    nangles: int


class Inputs(NamedTuple):
    x: Tensor
    dt: Tensor
    trap: Tensor
    angles: Tensor
    B: Tensor
    C: Tensor
    B_bias: Tensor
    C_bias: Tensor


class State(NamedTuple):
    angle: Tensor
    ssm: Tensor
    B: Tensor
    x: Tensor


class Scan(NamedTuple):
    """What every kernel around the scan takes."""

    inputs: Inputs
    dims: Dims
    sequences: Sequences
    phases: Phases


class Torques(NamedTuple):
    """Gradients of turning, in float32. That of an angle that a token adds is `whole` less that of the state there."""

    of_tokens: Tensor  # (batch, term, chunk, tile of dstate): of k and q, in the order of the phases
    terms: int  # of each head
    at_boundaries: Tensor  # (batch, boundary, head, angle): of the state between two intervals
    whole: Tensor  # (sequence, head, angle): of the initial state and all tokens together
    length: int  # of an interval


@dataclass(frozen=True)
class AddPhases(Kernel):
    """A block takes one chunk and tile of dstate, and each of its warps one head."""

    angles: Element
    shares_angles: bool  # between the heads
    starts_early: bool = False

    entry = "ssdnumba.ops.mamba3.kernels.phases:add_phases"
    heads = 8
    threads = heads * WARP
    blocks_per_sm = 5
    pitch = 4 * (CHUNK + 4)  # bytes for a head's tokens and the next one; the padding keeps the heads in distinct banks
    rates_offset = 4 * heads * pitch
    shared_bytes = rates_offset + 4 * CHUNK * WARP


class AddPhasesArguments(NamedTuple):
    scan: Scan
    log_decay: Tensor
    weights: Tensor
    own_dt: Tensor  # for a scan that does not read the records


@dataclass(frozen=True)
class CarryStates(Kernel):
    """A block takes one head of one sequence."""

    starts_early: bool = False

    entry = "ssdnumba.ops.mamba3.kernels.carry_states:carry_states"
    threads = WARPGROUP
    blocks_per_sm = 2


class CarryStatesArguments(NamedTuple):
    scan: Scan
    initial: State
    final: State  # the scan fills its `ssm`
    entering: Tensor  # the scan's initial state


@dataclass(frozen=True)
class Rotate(Kernel):
    """A block takes one chunk, head and tile of dstate."""

    starts_early: bool = False

    entry = "ssdnumba.ops.mamba3.kernels.rotate:rotate"
    threads = WARPGROUP
    blocks_per_sm = 5


class RotateArguments(NamedTuple):
    scan: Scan
    k: Tensor
    q: Tensor


@dataclass(frozen=True)
class GradStates(CarryStates):
    entry = "ssdnumba.ops.mamba3.kernels.grad_states:grad_states"
    shared_bytes = 4 * WARP


class GradStatesArguments(NamedTuple):
    scan: Scan
    torques: Torques
    initial: State
    dinitial: State
    final: State
    dfinal: State
    entering: Tensor
    dentering: Tensor
    dx: Tensor
    dk: Tensor  # if it is in memory
    dfirst_weight: Tensor  # (sequence, head), float32: of the weight that the first token gives the initial x and k


@dataclass(frozen=True)
class TurnBack(Kernel):
    """A block takes one chunk and tile of dstate, while a group's heads stream past."""

    starts_early: bool = False

    entry = "ssdnumba.ops.mamba3.kernels.turn_back:turn_back"
    threads = CHUNK // RUN.count * WARP
    inputs_offset = 2 * 16 * threads  # after each thread's sums for the biases, for two heads in turn
    shared_bytes = inputs_offset + RUN.count * 16 * threads


class TurnBackArguments(NamedTuple):
    scan: Scan
    torques: Tensor
    dk: Tensor
    dq: Tensor
    own_dt: Tensor
    g_dot_x: Tensor
    dB: Tensor
    dC: Tensor
    dB_bias: Tensor  # (chunk, head, dstate), float32
    dC_bias: Tensor


@dataclass(frozen=True)
class GradAngles(Kernel):
    """A block takes one interval and tile of dstate, for some heads in turn."""

    angles: Element
    shares_angles: bool  # between the heads, whose gradients it then adds up
    starts_early: bool = False

    entry = "ssdnumba.ops.mamba3.kernels.angles:grad_angles"
    tokens = Count(4 * RUN.count)  # of a warp
    threads = 2 * CHUNK // tokens.count * WARP  # for the longest interval
    shared_bytes = 2 * 4 * threads  # each thread's sum of torques, for two heads in turn

    @property
    def blocks_per_sm(self) -> int:
        return 2 if self.shares_angles else 3


class GradAnglesArguments(NamedTuple):
    scan: Scan
    torques: Torques
    dangles: Tensor  # if the heads share them: (split and batch, token, 1, angle), float32
    dturning_dt: Tensor  # (tile, batch, token, head), float32: what the angles add to the gradient of dt
    batch: int
    heads: int  # in a split


@dataclass(frozen=True)
class GradWeights(Kernel):
    """A warp takes one token of 32 heads."""

    starts_early: bool = False

    entry = "ssdnumba.ops.mamba3.kernels.weights:grad_weights"
    tokens = 8
    threads = tokens * WARP
    blocks_per_sm = 8


class GradWeightsArguments(NamedTuple):
    scan: Scan
    dweights: Tensor
    down_dt: Tensor
    dturning_dt: Tensor
    dfirst_weight: Tensor
    ddt: Tensor
    dtrap: Tensor


@dataclass(frozen=True)
class Step(Kernel):
    """A block takes one head of one row, so it alone touches those four states."""

    vector: Vector  # of `ssm`
    starts_early: bool = False

    entry = "ssdnumba.ops.mamba3.kernels.step:mamba3_step"
    threads = 256
    rows, columns = Count(8), Count(4)  # of `ssm`, in each thread
    vector_bytes = 4 * WARP * columns.count
    channels_offset = 3 * vector_bytes  # after k, q and the last k, in the columns that the block holds
    decay_offset = channels_offset + 16 * threads
    shared_bytes = decay_offset + 4

    @property
    def blocks_per_sm(self) -> int:
        return 1 if self.vector.count == 1 else 3 if self.starts_early else 2  # more would spill

    @property
    def is_tight(self) -> bool:
        return self.blocks_per_sm == 3


class StepArguments(NamedTuple):
    inputs: Inputs  # without the axis of tokens
    dims: Dims
    state: State
    log_decay: Tensor
    D: Tensor
    z: Tensor
    y: Tensor
    indices: Tensor
    pool: int
    lane_bits: int  # 2**lane_bits lanes share a row of `ssm`: from `rows` to 32
