"""Finds a sequence's tokens and states.

Offsets and indices on the GPU are unchecked, so each is forced into range here.
"""

from typing import NamedTuple

from ssdnumba.kernels.arguments import Heads, Sequences
from ssdnumba.runtime.language import device, narrow, widen
from ssdnumba.tiles.elements import load_integer
from ssdnumba.tiles.sizes import TILE
from ssdnumba.tiles.tensor import Matrix, Tensor

NO_ROW = -1


class Extent(NamedTuple):
    batch: int
    start: int
    stop: int
    initial_row: int
    final_row: int
    padding: bool  # y is 0 and no state is touched


class Strip(NamedTuple):
    head: int
    channel: int  # the first
    group: int


@device
def strip_at(heads: Heads, index: int) -> Strip:
    head = index // heads.strips_per_head
    return Strip(head, (index - head * heads.strips_per_head) * TILE, index // heads.strips_per_group)


@device
def state_of(states: Tensor, heads: Heads, row: int, strip: Strip) -> Matrix:
    """One strip of a state, as (channel, dstate). It is empty for `NO_ROW`."""
    channels = heads.headdim - strip.channel if row >= 0 else 0
    address = states.at(row, strip.head, strip.channel, 0)
    return Matrix(address, states.dtype, states.strides[2], states.strides[3], channels, heads.dstate)


@device
def tokens_of(tensor: Tensor, batch: int, token: int, count: int, head: int, width: int) -> Matrix:
    """Some tokens of one head or group, as (token, channel)."""
    return Matrix(tensor.at(batch, token, head, 0), tensor.dtype, tensor.strides[1], tensor.strides[3], count, width)


@device
def offset_of(sequences: Sequences, sequence: int) -> int:
    """Where a packed sequence starts. The tokens after the last one form one more, of padding."""
    if sequence > sequences.total:
        return sequences.tokens
    if sequence == 0:
        return 0
    return narrow(min(max(load_integer(sequences.offsets, sequence), widen(0)), widen(sequences.tokens)))


@device
def position_of(sequences: Sequences, sequence: int, unit: int, cost: int) -> int:
    """A packed sequence's place on a line with a position for each `unit` tokens, and `cost` more for each sequence."""
    return offset_of(sequences, sequence) // unit + cost * sequence


@device
def sequence_at(sequences: Sequences, position: int, unit: int, cost: int) -> int:
    """Bisection is monotonic in its key even if the offsets are not."""
    sequence, above = 0, sequences.total + 1
    while above - sequence > 1:
        middle = (sequence + above) >> 1
        if position_of(sequences, middle, unit, cost) <= position:
            sequence = middle
        else:
            above = middle
    return sequence


@device
def pool_row(rows: Tensor, sequence: int, pool: int) -> int:
    row = load_integer(rows, sequence) if rows.present() else widen(sequence)
    return narrow(row) if 0 <= row < pool else NO_ROW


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
