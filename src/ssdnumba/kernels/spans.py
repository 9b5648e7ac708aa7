"""The backward's spans: where they lie, where their states are kept, and which block takes what."""

from typing import NamedTuple

from ssdnumba.kernels.arguments import C_SIDE, Heads, KeyWork, Sequences, Side, Spans
from ssdnumba.kernels.schedule import NO_SLOT
from ssdnumba.kernels.sequences import Strip, extent_of, position_of, sequence_at, tokens_of
from ssdnumba.ptx.arithmetic import select
from ssdnumba.ptx.memory import FloatPair, global_float_if, set_global_float, set_global_float_pair
from ssdnumba.ptx.threads import block_index, thread_index, uniform
from ssdnumba.runtime.language import device
from ssdnumba.tiles.fragments import fragment_row, holds_diagonal
from ssdnumba.tiles.sizes import WARPGROUP, ceil_div
from ssdnumba.tiles.tensor import Matrix, Tensor


class Span(NamedTuple):
    number: int
    batch: int
    token: int
    tokens: int  # 0 for a number that no span has
    live: int  # the tokens to read: none in padding, whose gradients are then 0
    slots: tuple[int, int]  # of the states that enter and leave


class Task(NamedTuple):
    """One block's part of the gradients of B and C."""

    span: Span
    side: int
    group: int
    part: int
    piece: int  # which slice of the group's strips
    first_strip: int
    strips: int


@device
def boundary_slot(spans: Spans, sequence: int, batch: int, start: int, stop: int, token: int) -> int:
    """Where the state before `token` is kept. It is `NO_SLOT` for a state of zeros.

    Boundaries inside sequences are at least a span apart, so the token alone tells them apart.
    """
    if start < token < stop:
        return batch * spans.per_row + token // spans.length - 1
    return spans.first_edge + sequence if (spans.has_initial if token == start else spans.has_final) else NO_SLOT


@device
def saved_state(states: Tensor, heads: Heads, slot: int, strip: Strip) -> Matrix:
    """As (channel, dstate)."""
    channels = 0 if slot == NO_SLOT else heads.headdim - strip.channel
    return tokens_of(states, slot, strip.channel, channels, strip.head, heads.dstate)


@device
def store_unit(spans: Spans, slot: int, strip: int, part: int, unit: float) -> None:
    """From the warpgroup that saved the gradient of a state."""
    if thread_index() % WARPGROUP == 0:
        set_global_float(spans.units.at(slot, strip, part, 0), unit)


@device
def leaving_unit(spans: Spans, span: Span, strip: int, part: int) -> float:
    """Of the span's E."""
    has_one = spans.units.present() & (span.slots[1] != NO_SLOT)
    return select(has_one, global_float_if(has_one, spans.units.at(span.slots[1], strip, part, 0)), 1.0)


@device
def span_at(spans: Spans, sequences: Sequences, number: int) -> Span:
    if sequences.packed():
        sequence = sequence_at(sequences, number, spans.length, 1)
        index = number - position_of(sequences, sequence, spans.length, 1)
    else:
        each = ceil_div(sequences.tokens, spans.length)
        sequence, index = number // each, number % each
    extent = extent_of(sequences, sequence)
    token = min(extent.start + index * spans.length, extent.stop)
    tokens = min(spans.length, extent.stop - token)
    if extent.padding or tokens == 0:
        return Span(number, extent.batch, token, tokens, 0, (NO_SLOT, NO_SLOT))
    entering = boundary_slot(spans, sequence, extent.batch, extent.start, extent.stop, token)
    leaving = boundary_slot(spans, sequence, extent.batch, extent.start, extent.stop, token + tokens)
    return Span(number, extent.batch, token, tokens, tokens, (entering, leaving))


@device
def task_of_block(work: KeyWork) -> Task:
    """The two sides of a span are neighbours, so L2 serves the second one's reads."""
    rest, side = block_index() >> 1, block_index() & 1
    rest, part = rest // work.sums.parts, rest % work.sums.parts
    rest, piece = rest // work.slices, rest % work.slices
    number, group = rest // work.groups, rest % work.groups
    each = ceil_div(work.heads.strips_per_group, work.slices)
    strips = min(each, work.heads.strips_per_group - piece * each)
    span = span_at(work.spans, work.sequences, number)
    slots = uniform(span.slots[0]), uniform(span.slots[1])
    span = Span(number, uniform(span.batch), uniform(span.token), uniform(span.tokens), uniform(span.live), slots)
    first_strip = group * work.heads.strips_per_group + piece * each
    return Task(span, side, uniform(group), uniform(part), uniform(piece), uniform(first_strip), uniform(strips))


@device
def sides_of(work: KeyWork, task: Task) -> tuple[Side, Side]:
    """The block's own, then the other."""
    return work.sides if task.side == C_SIDE else (work.sides[1], work.sides[0])


@device
def gradient_of(work: KeyWork, task: Task, offset: int, width: int) -> Matrix:
    """Where the block's result goes, from the span's token `offset` on."""
    span, target = task.span, sides_of(work, task)[0].gradient
    batch = task.piece * work.batch + span.batch
    rows = tokens_of(target, batch, span.token + offset, span.tokens - offset, task.group, work.heads.dstate)
    return rows.from_column(task.part * width)


@device
def store_token_sums(
    work: KeyWork, task: Task, strip: int, offset: int, through_state: FloatPair, pairs: FloatPair, own: FloatPair
) -> None:
    """Of this thread's two rows. `own` is the diagonal of g x^T, in the threads that hold it."""
    span, row = task.span, offset + fragment_row()
    start = work.sums.tokens.at(task.side, strip * work.sums.parts + task.part, span.batch, span.token) + 8 * row
    for i in range(2):
        sums = (through_state[i] + pairs[i], own[i]) if task.side == C_SIDE else (through_state[i], pairs[i])
        if holds_diagonal() and row + 8 * i < span.live:
            set_global_float_pair(start + 64 * i, sums)


@device
def store_key_diagonal(work: KeyWork, task: Task, offset: int, diagonal: FloatPair) -> None:
    for i in range(2):
        row = offset + fragment_row() + 8 * i
        if task.side == C_SIDE and task.piece == 0 and holds_diagonal() and row < task.span.live:
            address = work.sums.keys.at(task.span.batch, task.span.token + row, task.group, task.part)
            set_global_float(address, diagonal[i])


@device
def store_state_dot(work: KeyWork, task: Task, strip: int, share: float) -> None:
    """From the 32 threads of a warpgroup that hold the diagonal."""
    term, index = strip * work.sums.parts + task.part, thread_index() % WARPGROUP // 4
    if holds_diagonal():
        set_global_float(work.sums.states.at(task.span.number, term, index, task.side), share)
