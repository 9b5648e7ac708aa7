"""Which tiles a block works on. Pure functions, which the tests also run on the host.

A chain is one sequence for one lane: the one or two strips that a block takes together. Its tiles
depend on each other in order. Each block first takes `rounds` whole chains in turn, so that
neighbours read the same B and C at the same time. The other chains lie end to end, one position to
a tile, and every block gets an equal share of the positions. A share may begin and end in the
middle of a chain; `handover` says how the state crosses such a cut.

In a batch, `line` is the length of a chain. With packed sequences it is the length of all the
chains of one lane, and a block finds its cuts by bisecting the offsets.
"""

from typing import NamedTuple

from ssdnumba.kernels.arguments import DELIVER, REPLAY, RESUME, SEQUENCE_COST, SUMMARISE, Schedule, Sequences
from ssdnumba.kernels.sequences import NO_ROW, extent_of, offset_of, position_of, sequence_at
from ssdnumba.runtime.language import device
from ssdnumba.tiles.sizes import TILE, ceil_div

NO_SLOT = PADDING = -1


class Cut(NamedTuple):
    chain: int
    tile: int


class Share(NamedTuple):
    block: int
    begin: Cut
    end: Cut


class Piece(NamedTuple):
    """Consecutive tiles of one chain. A state comes from, and goes to, a slot if there is one and else a row."""

    lane: int
    batch: int
    start: int  # the sequence's tokens
    stop: int
    first_tile: int
    first_output_tile: int  # the tiles before this one only update the state
    end_tile: int
    sequence: int  # or PADDING
    source_row: int
    source_slot: int
    sink_row: int
    sink_slot: int

    @device
    def tokens(self, tile: int, reverse: bool) -> tuple[int, int]:
        """The tile's first token, and how many it has. In reverse, tiles count from the sequence's end."""
        if reverse:
            tile = ceil_div(self.stop - self.start, TILE) - 1 - tile
        token = self.start + tile * TILE
        return token, 0 if reverse and tile < 0 else min(TILE, self.stop - token)


@device
def cut_before(schedule: Schedule, sequences: Sequences, block: int) -> Cut:
    position = block * schedule.share + block * schedule.remainder // schedule.blocks
    line, offset = position // schedule.line, position % schedule.line
    if not sequences.packed():
        return Cut(schedule.rounds * schedule.blocks + line, offset)
    sequence = sequence_at(sequences, offset, TILE, SEQUENCE_COST)
    tiles = ceil_div(max(0, offset_of(sequences, sequence + 1) - offset_of(sequences, sequence)), TILE)
    tile = tiles - (position_of(sequences, sequence + 1, TILE, SEQUENCE_COST) - offset)
    return Cut(line * (sequences.total + 1) + sequence, max(0, min(tile, tiles - 1)))


@device
def share_of(schedule: Schedule, sequences: Sequences, block: int) -> Share:
    return Share(block, cut_before(schedule, sequences, block), cut_before(schedule, sequences, block + 1))


@device
def piece_count(schedule: Schedule, sequences: Sequences, share: Share) -> int:
    hands_on = share.end.tile > 0
    if schedule.handover == SUMMARISE:
        if not hands_on:
            return 0
        return 1 if continues(share) or sequences.initial_pool == 0 else 2
    if schedule.handover == DELIVER:
        return int(not hands_on)
    return schedule.rounds + share.end.chain - share.begin.chain + int(hands_on)


@device
def continues(share: Share) -> bool:
    """Whether the share lies inside one chain, with a cut at both ends."""
    return share.begin.tile > 0 and share.begin.chain == share.end.chain


@device
def _chain_at(schedule: Schedule, share: Share, index: int) -> int:
    """A share runs backwards: the state that it hands on is ready early, and the one it awaits is needed late."""
    if schedule.handover == SUMMARISE:
        return share.end.chain
    if index < schedule.rounds:
        return index * schedule.blocks + share.block
    return share.end.chain - int(share.end.tile == 0) - (index - schedule.rounds)


@device
def piece_at(schedule: Schedule, sequences: Sequences, share: Share, index: int) -> Piece:
    chain, handover = _chain_at(schedule, share, index), schedule.handover
    if sequences.packed():
        lane, sequence = chain // (sequences.total + 1), chain % (sequences.total + 1)
    else:
        sequence, lane = chain // schedule.lanes, chain % schedule.lanes
    extent = extent_of(sequences, sequence)
    hands_on = chain == share.end.chain
    first = share.begin.tile if chain == share.begin.chain else 0
    end = share.end.tile if hands_on else ceil_div(extent.stop - extent.start, TILE)
    first_output = end if handover == SUMMARISE else first
    if handover == REPLAY:
        first = 0
    source_row = extent.initial_row if first == 0 else NO_ROW
    source_slot = share.block - 1 if first > 0 and handover != SUMMARISE else NO_SLOT
    sink_row = NO_ROW if hands_on else extent.final_row
    sink_slot = share.block if hands_on and handover != REPLAY and handover != RESUME else NO_SLOT

    # The block with a chain's end may overwrite the initial state before the block with its start
    # has read it. So the summary also saves a copy, as a piece with no tiles.
    spare_slot = schedule.blocks + share.block
    if handover == SUMMARISE and index == 1:
        first_output, end, sink_slot = 0, 0, spare_slot
    if handover == RESUME and hands_on and source_row != NO_ROW:
        source_slot = spare_slot
    return Piece(
        lane, extent.batch, extent.start, extent.stop, first, first_output, end,
        PADDING if extent.padding else sequence, source_row, source_slot, sink_row, sink_slot,
    )  # fmt: skip
