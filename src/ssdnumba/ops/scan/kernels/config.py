"""The variants and parameters of the scan's kernels that both backends use. No Numba here."""

from dataclasses import dataclass
from typing import NamedTuple

from ssdnumba.dsl.language import Count, Kernel, Pointer
from ssdnumba.dsl.tiles.sizes import TILE, WARP, WARPGROUP
from ssdnumba.dsl.tiles.tensor import DtParams, Sequences, Tensor, Vector
from ssdnumba.ops.scan.kernels.arguments import Carry, Documents, GradBCJob, Schedule, Snapshots


@dataclass(frozen=True)
class Combine(Kernel):
    starts_early: bool = False

    entry = "ssdnumba.ops.scan.kernels.combine:combine"
    threads = 64
    block_values = 4 * threads
    block_slots = 8  # few slots start a chain, and a block for each would take several waves


class CombineArguments(NamedTuple):
    carry: Carry
    slots: int
    head_tiles: int
    blocks_per_head_tile: int


@dataclass(frozen=True)
class ClearCounters(Kernel):
    starts_early: bool = False

    entry = "ssdnumba.ops.scan.kernels.counters:clear_counters"
    threads = 256


class Counters(NamedTuple):
    """A chunk scan's flags and tickets."""

    first: Pointer
    total: int


@dataclass(frozen=True)
class ListSequences(Kernel):
    starts_early: bool = False
    finds_documents: bool = False  # it first writes the sequences' offsets itself

    entry = "ssdnumba.ops.scan.kernels.sequence_table:list_sequences"
    threads = 512
    shared_bytes = 16 * threads // WARP


class ListSequencesArguments(NamedTuple):
    schedule: Schedule
    sequences: Sequences
    writes_padding: int
    counters: Counters  # which it clears on the way
    documents: Documents


@dataclass(frozen=True)
class FillStates(Kernel):
    """A block takes one head of a final state or a snapshot."""

    starts_early: bool = False

    entry = "ssdnumba.ops.scan.kernels.unscanned:fill_states"
    threads = WARPGROUP
    blocks_per_sm = 8


class FillStatesArguments(NamedTuple):
    documents: Documents
    nheads: int
    headdim: int
    dstate: int
    finals: int  # the states that come before the snapshots
    initial: Tensor
    final: Tensor
    snapshots: Snapshots


class DstatePart:
    """What a block of either backend's `grad_bc` takes of dstate."""

    width: int

    @property
    def dstate_tiles(self) -> int:
        return self.width // TILE

    @property
    def gradient_values(self) -> Count:
        return Count(TILE * self.width // WARPGROUP)


@dataclass(frozen=True)
class GradDt(Kernel):
    starts_early: bool = False

    entry = "ssdnumba.ops.scan.kernels.grad_dt:grad_dt"
    heads = 8
    threads = heads * WARP
    pitch = 4 * (4 * WARP + 4)  # bytes for a head's tokens; the padding keeps the heads in distinct banks
    staged_bytes = heads * pitch
    shared_bytes = 2 * staged_bytes  # for dt, and for the log decays
    blocks_per_sm = 4
    has_own_dt = False


@dataclass(frozen=True)
class GradOwnDt(GradDt):
    """For a scan with `own_dt`. It has two more results by token."""

    shared_bytes = 4 * GradDt.staged_bytes
    blocks_per_sm = 3
    has_own_dt = True


class GradDtArguments(NamedTuple):
    job: GradBCJob
    nheads: int
    ddt: Tensor
    dlog_decay: Tensor
    # Each interval's float32 share of these gradients: (interval, head), and for D (interval, head, channel or 1).
    dA: Tensor
    dbias: Tensor
    dD: Tensor
    # Like dt: the gradient of `own_dt`, and any g . x for what `grad_bc` left out.
    down_dt: Tensor
    g_dot_x: Tensor


@dataclass(frozen=True)
class StateTorques(Kernel):
    """A warp takes one interval, head and tile of dstate."""

    vector: Vector  # of the saved states
    starts_early: bool = False

    entry = "ssdnumba.ops.scan.kernels.torques:state_torques"
    warps = 4
    threads = warps * WARP

    @property
    def blocks_per_sm(self) -> int:
        return 5 if self.vector.words == 2 else 2


class StateTorquesArguments(NamedTuple):
    job: GradBCJob
    torques: Tensor  # (batch, boundary, head, pair of columns), float32
    nheads: int
    tiles: int


@dataclass(frozen=True)
class SumLogDecays(Kernel):
    entry = "ssdnumba.ops.scan.kernels.segments:sum_log_decays"
    threads = 512
    shared_bytes = 4 * threads
    blocks_per_sm = 2
    tokens = 256  # that a block takes, for 32 heads


class SumLogDecaysArguments(NamedTuple):
    dt_params: DtParams
    sums: Tensor  # (run of tokens, batch, head), float32
    batch: int
    seqlen: int
    nheads: int


@dataclass(frozen=True)
class JoinSegments(Kernel):
    entry = "ssdnumba.ops.scan.kernels.segments:join_segments"
    threads = 256
    blocks_per_sm = 4
    block_values = 4 * threads


class JoinSegmentsArguments(NamedTuple):
    """All in float32. A chain is one head of one sequence."""

    added: Tensor  # (segment, chain, value)
    logs: Tensor  # (segment, chain)
    start: Tensor  # (chain, value), or absent
    joined: Tensor
    segments: int
    values: int
