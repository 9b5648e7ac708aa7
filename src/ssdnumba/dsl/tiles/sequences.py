"""Finds a sequence's tokens and states.

Offsets and indices on the GPU are unchecked, so each is forced into range here.
"""

from typing import NamedTuple

from ssdnumba.dsl.language import device, narrow, widen
from ssdnumba.dsl.ptx.memory import global_word_from_l2
from ssdnumba.dsl.tiles.elements import load_integer
from ssdnumba.dsl.tiles.sizes import CHUNK, ceil_div
from ssdnumba.dsl.tiles.tensor import Matrix, Sequences, Tensor

NO_ROW = -1


class Extent(NamedTuple):
    batch: int
    start: int
    stop: int
    initial_row: int
    final_row: int
    padding: bool  # y is 0 and no state is touched


class Span(NamedTuple):
    """One of the intervals that the sequences are cut into."""

    sequence: int
    extent: Extent
    token: int
    tokens: int  # 0 for a number that no interval has

    @device
    def live(self) -> int:
        return 0 if self.extent.padding else self.tokens


@device
def offset_of(sequences: Sequences, sequence: int) -> int:
    """Where a packed sequence starts. The tokens after the last one form one more, of padding."""
    if sequence > sequences.total:
        return sequences.tokens
    if sequence == 0:
        return 0
    return narrow(min(max(load_integer(sequences.offsets, sequence), widen(0)), widen(sequences.tokens)))


@device
def first_interval_of(sequences: Sequences, sequence: int, length: int) -> int:
    """Of a packed sequence, with intervals of `length` tokens. Each sequence before it may end in a partial one."""
    return offset_of(sequences, sequence) // length + sequence


@device
def locate_interval(sequences: Sequences, number: int, length: int) -> tuple[int, int]:
    """Its sequence, and its index there. Bisection is monotonic in its key even if the offsets are not."""
    if not sequences.packed():
        per_row = max(1, ceil_div(sequences.tokens, length))
        return number // per_row, number % per_row
    sequence, above = 0, sequences.total + 1
    while above - sequence > 1:
        middle = (sequence + above) >> 1
        if first_interval_of(sequences, middle, length) <= number:
            sequence = middle
        else:
            above = middle
    return sequence, number - first_interval_of(sequences, sequence, length)


@device
def pool_row(rows: Tensor, sequence: int, pool: int) -> int:
    row = load_integer(rows, sequence) if rows.present() else widen(sequence)
    return narrow(row) if 0 <= row < pool else NO_ROW


@device
def likely_row(rows: Tensor, sequence: int, pool: int) -> int:
    """For a prefetch. The kernel before may still write the indices, and a wrong guess only wastes that."""
    row = global_word_from_l2(rows.at(sequence, 0, 0, 0)) if rows.present() else sequence
    return row if 0 <= row < pool else NO_ROW


@device
def state_from_channel(pool: Tensor, row: int, head: int, first: int, headdim: int, dstate: int) -> Matrix:
    """Of a (row, head, channel, dstate) tensor. It is empty for `NO_ROW`."""
    channels = 0 if row == NO_ROW else headdim - first
    return Matrix(pool.at(row, head, first, 0), pool.dtype, pool.strides[2], pool.strides[3], channels, dstate)


@device
def clamped(count: int, most: int) -> int:
    return min(max(count, 0), most)


@device
def count_or_all(counts: Tensor, index: int, most: int) -> int:
    return narrow(min(max(load_integer(counts, index), widen(0)), widen(most))) if counts.present() else most


@device
def extent_of(sequences: Sequences, sequence: int) -> Extent:
    batch, start, stop = sequence, 0, sequences.tokens
    if sequences.packed():
        batch, start = 0, offset_of(sequences, sequence)
        stop = max(start, offset_of(sequences, sequence + 1))
    if sequence < sequences.total:
        final_row = pool_row(sequences.final_rows, sequence, sequences.final_pool)
        if final_row != NO_ROW or not sequences.final_rows.present():
            initial_row = pool_row(sequences.initial_rows, sequence, sequences.initial_pool)
            return Extent(batch, start, stop, initial_row, final_row, False)
    return Extent(batch, start, stop, NO_ROW, NO_ROW, True)


@device
def span_at(sequences: Sequences, number: int, length: int) -> Span:
    sequence, index = locate_interval(sequences, number, length)
    extent = extent_of(sequences, sequence)
    token = min(extent.start + index * length, extent.stop)
    return Span(sequence, extent, token, min(length, extent.stop - token))


@device
def chunk_in_row(sequences: Sequences, sequence: int, token: int) -> int:
    """The number of the chunk that starts there. Each packed sequence before it may end in a partial one."""
    return token // CHUNK + (sequence if sequences.packed() else 0)


@device
def boundary_in_row(sequences: Sequences, sequence: int, token: int, length: int) -> int:
    """The number of an interval's start. The next is that of its end, also where the sequence ends too."""
    return token // length + (2 * sequence if sequences.packed() else 0)
