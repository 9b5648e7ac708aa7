"""Which chunks a block works on. Pure functions, which the tests also run on the host.

A chain is one sequence for one bundle: the one or two head tiles that a block takes together. Its chunks
depend on each other in order. Each block first takes `rounds` whole chains in turn, so that
neighbours read the same B and C at the same time. The other chains lie end to end, one position to
a chunk, and every block gets an equal range of the positions, as in stream-K. Such a work range
may begin and end in the middle of a chain; `handover` says how the state crosses such a cut.

In a batch, `line` is the length of a chain. With packed sequences it is the length of all the
chains of one bundle, and a block finds its cuts by bisecting the offsets.
"""

from typing import NamedTuple

from ssdnumba.dsl.language import device
from ssdnumba.dsl.tiles.sequences import NO_ROW, extent_of, offset_of, position_of, sequence_at
from ssdnumba.dsl.tiles.sizes import CHUNK, ceil_div
from ssdnumba.dsl.tiles.tensor import Sequences
from ssdnumba.ops.scan.kernels.arguments import DELIVER, REPLAY, RESUME, SEQUENCE_COST, SUMMARISE, Schedule

NO_SLOT = PADDING = -1


class Cut(NamedTuple):
    chain: int
    chunk: int


class WorkRange(NamedTuple):
    block: int
    begin: Cut
    end: Cut


class WorkTile(NamedTuple):
    """Consecutive chunks of one chain. A state comes from, and goes to, a slot if there is one and else a row."""

    bundle: int
    batch: int
    start: int  # the sequence's tokens
    stop: int
    first_chunk: int
    first_output_chunk: int  # the chunks before this one only update the state
    end_chunk: int
    sequence: int  # or PADDING
    source_row: int
    source_slot: int
    sink_row: int
    sink_slot: int

    @device
    def tokens(self, chunk: int, reverse: bool) -> tuple[int, int]:
        """The chunk's first token, and how many it has. In reverse, chunks count from the sequence's end."""
        if reverse:
            chunk = ceil_div(self.stop - self.start, CHUNK) - 1 - chunk
        token = self.start + chunk * CHUNK
        return token, 0 if reverse and chunk < 0 else min(CHUNK, self.stop - token)


@device
def cut_before(schedule: Schedule, sequences: Sequences, block: int) -> Cut:
    position = block * schedule.per_block + block * schedule.remainder // schedule.blocks
    line, offset = position // schedule.line, position % schedule.line
    if not sequences.packed():
        return Cut(schedule.rounds * schedule.blocks + line, offset)
    sequence = sequence_at(sequences, offset, CHUNK, SEQUENCE_COST)
    chunks = ceil_div(max(0, offset_of(sequences, sequence + 1) - offset_of(sequences, sequence)), CHUNK)
    chunk = chunks - (position_of(sequences, sequence + 1, CHUNK, SEQUENCE_COST) - offset)
    return Cut(line * (sequences.total + 1) + sequence, max(0, min(chunk, chunks - 1)))


@device
def work_range_of(schedule: Schedule, sequences: Sequences, block: int) -> WorkRange:
    return WorkRange(block, cut_before(schedule, sequences, block), cut_before(schedule, sequences, block + 1))


@device
def work_tile_count(schedule: Schedule, sequences: Sequences, work_range: WorkRange) -> int:
    hands_on = work_range.end.chunk > 0
    if schedule.handover == SUMMARISE:
        if not hands_on:
            return 0
        return 1 if continues(work_range) or sequences.initial_pool == 0 else 2
    if schedule.handover == DELIVER:
        return int(not hands_on)
    return schedule.rounds + work_range.end.chain - work_range.begin.chain + int(hands_on)


@device
def continues(work_range: WorkRange) -> bool:
    """Whether the work range lies inside one chain, with a cut at both ends."""
    return work_range.begin.chunk > 0 and work_range.begin.chain == work_range.end.chain


@device
def _chain_at(schedule: Schedule, work_range: WorkRange, index: int) -> int:
    """A work range runs backwards: the state that it hands on is ready early, and the one it awaits is needed late."""
    if schedule.handover == SUMMARISE:
        return work_range.end.chain
    if index < schedule.rounds:
        return index * schedule.blocks + work_range.block
    return work_range.end.chain - int(work_range.end.chunk == 0) - (index - schedule.rounds)


@device
def work_tile_at(schedule: Schedule, sequences: Sequences, work_range: WorkRange, index: int) -> WorkTile:
    chain, handover = _chain_at(schedule, work_range, index), schedule.handover
    if sequences.packed():
        bundle, sequence = chain // (sequences.total + 1), chain % (sequences.total + 1)
    else:
        sequence, bundle = chain // schedule.bundles, chain % schedule.bundles
    extent = extent_of(sequences, sequence)
    hands_on = chain == work_range.end.chain
    first = work_range.begin.chunk if chain == work_range.begin.chain else 0
    end = work_range.end.chunk if hands_on else ceil_div(extent.stop - extent.start, CHUNK)
    first_output = end if handover == SUMMARISE else first
    if handover == REPLAY:
        first = 0
    source_row = extent.initial_row if first == 0 else NO_ROW
    source_slot = work_range.block - 1 if first > 0 and handover != SUMMARISE else NO_SLOT
    sink_row = NO_ROW if hands_on else extent.final_row
    sink_slot = work_range.block if hands_on and handover != REPLAY and handover != RESUME else NO_SLOT

    # The block with a chain's end may overwrite the initial state before the block with its start
    # has read it. So the summary also saves a copy, as a work tile with no chunks.
    spare_slot = schedule.blocks + work_range.block
    if handover == SUMMARISE and index == 1:
        first_output, end, sink_slot = 0, 0, spare_slot
    if handover == RESUME and hands_on and source_row != NO_ROW:
        source_slot = spare_slot
    return WorkTile(
        bundle, extent.batch, extent.start, extent.stop, first, first_output, end,
        PADDING if extent.padding else sequence, source_row, source_slot, sink_row, sink_slot,
    )  # fmt: skip
