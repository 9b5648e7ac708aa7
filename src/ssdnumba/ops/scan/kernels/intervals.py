"""The backward's intervals: where they lie, where their states are kept, and which block takes what."""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Long, Pointer, device, widen
from ssdnumba.dsl.ptx.memory import FloatPair, global_float_if, set_global_float
from ssdnumba.dsl.ptx.threads import uniform
from ssdnumba.dsl.tiles.fragments import fragment_row, holds_diagonal
from ssdnumba.dsl.tiles.sequences import span_at
from ssdnumba.dsl.tiles.sizes import WARPGROUP, ceil_div
from ssdnumba.dsl.tiles.tensor import Matrix, Sequences, Tensor, tokens_of
from ssdnumba.ops.scan.kernels.arguments import B_SIDE, GradBCJob, Heads, Intervals, Side
from ssdnumba.ops.scan.kernels.heads import HeadTile
from ssdnumba.ops.scan.kernels.schedule import NO_SLOT


class Interval(NamedTuple):
    number: int
    batch: int
    token: int
    tokens: int  # 0 for a number that no interval has
    live: int  # the tokens to read: none in padding, whose gradients are then 0
    slots: tuple[int, int]  # of the states that enter and leave


class Task(NamedTuple):
    """One block's part of the gradients of B and C."""

    interval: Interval
    group: int
    part: int
    split: int  # which split of the group's head tiles
    first_head_tile: int
    head_tiles: int


class TermSums(NamedTuple):
    """One term's vectors over an interval's tokens."""

    row: Pointer  # with r
    g_dot_x: Pointer
    v: Pointer
    column: Pointer


@device
def boundary_slot(intervals: Intervals, sequence: int, batch: int, start: int, stop: int, token: int) -> int:
    """Where the state before `token` is kept. It is `NO_SLOT` for a state of zeros.

    Boundaries inside sequences are at least an interval apart, so the token alone tells them apart.
    """
    if start < token < stop:
        return batch * intervals.per_row + token // intervals.length - 1
    has_initial, has_final = intervals.has_initial, intervals.has_final
    return intervals.first_edge + sequence if (has_initial if token == start else has_final) else NO_SLOT


@device
def saved_state(states: Tensor, heads: Heads, slot: int, head_tile: HeadTile) -> Matrix:
    """As (channel, dstate)."""
    channels = 0 if slot == NO_SLOT else heads.headdim - head_tile.channel
    return tokens_of(states, slot, head_tile.channel, channels, head_tile.head, heads.dstate)


@device
def store_unit(intervals: Intervals, slot: int, head_tile: int, part: int, unit: float) -> None:
    """From the warpgroup that saved the gradient of a state."""
    if cuda.threadIdx.x % WARPGROUP == 0:
        set_global_float(intervals.units.at(slot, head_tile, part, 0), unit)


@device
def leaving_unit(intervals: Intervals, interval: Interval, head_tile: int, part: int) -> float:
    """Of the interval's E."""
    has_one = intervals.units.present() & (interval.slots[1] != NO_SLOT)
    return cuda.selp(has_one, global_float_if(has_one, intervals.units.at(interval.slots[1], head_tile, part, 0)), 1.0)


@device
def interval_at(intervals: Intervals, sequences: Sequences, number: int) -> Interval:
    sequence, extent, token, tokens = span_at(sequences, number, intervals.length)
    if extent.padding or tokens == 0:
        return Interval(number, extent.batch, token, tokens, 0, (NO_SLOT, NO_SLOT))
    entering = boundary_slot(intervals, sequence, extent.batch, extent.start, extent.stop, token)
    leaving = boundary_slot(intervals, sequence, extent.batch, extent.start, extent.stop, token + tokens)
    return Interval(number, extent.batch, token, tokens, tokens, (entering, leaving))


@device
def task_at(job: GradBCJob, index: int) -> Task:
    """The parts of dstate are neighbours, so L2 serves the second one's reads."""
    rest, part = index // job.sums.parts, index % job.sums.parts
    rest, split = rest // job.splits, rest % job.splits
    number, group = rest // job.groups, rest % job.groups
    each = ceil_div(job.heads.head_tiles_per_group, job.splits)
    head_tiles = min(each, job.heads.head_tiles_per_group - split * each)
    interval = interval_at(job.intervals, job.sequences, number)
    slots = uniform(interval.slots[0]), uniform(interval.slots[1])
    batch, token = uniform(interval.batch), uniform(interval.token)
    interval = Interval(number, batch, token, uniform(interval.tokens), uniform(interval.live), slots)
    first_head_tile = group * job.heads.head_tiles_per_group + split * each
    head_tiles = head_tiles if interval.live else 0  # padding only gets its zeros
    return Task(interval, uniform(group), uniform(part), uniform(split), uniform(first_head_tile), uniform(head_tiles))


@device
def gradient_of(job: GradBCJob, task: Task, side: Side, offset: int) -> Matrix:
    """Where the block's result goes, in all of dstate and from the interval's token `offset` on."""
    interval, target = task.interval, side.gradient
    batch = task.split * job.batch + interval.batch
    return tokens_of(target, batch, interval.token + offset, interval.tokens - offset, task.group, job.heads.dstate)


@device
def _place_of(job: GradBCJob, interval: Interval) -> Long:
    """Where an interval starts among all tokens. It gets up to 4 more places, so that it starts at a whole quad."""
    return (widen(interval.batch) * job.sequences.tokens + interval.token + 4 * widen(interval.number)) & -4


@device
def term_sums_at(job: GradBCJob, interval: Interval, term: int) -> TermSums:
    """An interval's sums lie together, since scattered writes would slow the reads around them."""
    sums, size = job.sums.tokens, 16 * ceil_div(interval.tokens, 4)
    first = sums.address + _place_of(job, interval) * sums.strides[0] + 4 * widen(term) * size
    return TermSums(first, first + size, first + 2 * size, first + 3 * size)


@device
def term_of(job: GradBCJob, task: Task, head_tile: int) -> int:
    return head_tile * job.sums.parts + task.part


@device
def bc_diagonal_at(job: GradBCJob, interval: Interval, part: int, group: int) -> Pointer:
    return job.sums.bc.at(part, group, 0, 0) + 4 * _place_of(job, interval)


@device
def store_bc_diagonal(job: GradBCJob, task: Task, group: int, offset: int, diagonal: FloatPair, wanted: bool) -> None:
    start = bc_diagonal_at(job, task.interval, task.part, group)
    for i in range(2):
        row = offset + fragment_row() + 8 * i
        if wanted and holds_diagonal() and row < task.interval.live:
            set_global_float(start + 4 * row, diagonal[i])


@device
def store_token_sums(
    job: GradBCJob,
    task: Task,
    head_tile: int,
    side: int,
    offset: int,
    through_state: FloatPair,
    pairs: FloatPair,
    own: FloatPair,
) -> None:
    """One side's, at this thread's two rows from `offset` on. `own` is only in the threads that hold the diagonal."""
    sums = term_sums_at(job, task.interval, term_of(job, task, head_tile))
    targets, row = (sums.v, sums.column) if side == B_SIDE else (sums.row, sums.g_dot_x), offset + fragment_row()
    for i in range(2):
        first, second = (through_state[i], pairs[i]) if side == B_SIDE else (through_state[i] + pairs[i], own[i])
        if holds_diagonal() and row + 8 * i < task.interval.live:
            set_global_float(targets[0] + 4 * row + 32 * i, first)
            set_global_float(targets[1] + 4 * row + 32 * i, second)


@device
def sequence_of(job: GradBCJob, interval: Interval) -> int:
    return interval.number - interval.token // job.intervals.length if job.sequences.packed() else interval.batch


@device
def ends_inside(job: GradBCJob, interval: Interval) -> bool:
    """Whether its sequence goes on after it."""
    return 0 <= interval.slots[1] < job.intervals.first_edge


@device
def state_dots_of(job: GradBCJob, task: Task, head_tile: int) -> Pointer:
    """Eight shares of <S, E>."""
    return job.sums.states.at(task.interval.number, term_of(job, task, head_tile), 0, 0)
