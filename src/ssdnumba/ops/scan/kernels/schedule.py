"""Which chunks a block works on. Pure functions, which the tests also run on the host.

A chain is one sequence for one bundle: the one or two head tiles that a block takes together. Its chunks
depend on each other in order. Each block first takes `rounds` whole chains in turn, so that
neighbours read the same B and C at the same time. The other chains lie end to end, one position to
a chunk, and every block gets an equal range of the positions, as in stream-K. Such a work range
may begin and end in the middle of a chain; `handover` says how the state crosses such a cut.

The cuts repeat, so a `team` of blocks is always at the same token. The lines are ordered so that its blocks
have neighbouring bundles, whose rows share pages of memory.

With fewer chains than blocks, a replay may instead cut all chains at the same `cuts`. The `team` is then the lines.

In a batch, `line` is the length of a chain. With packed sequences it is the length of all the chains
of one bundle. The host does not know their lengths, so `sequence_table.py` lays them out on the GPU.
A small call does without that launch: its sequences then lie on the line as their tokens do.
"""

from typing import NamedTuple

from ssdnumba.dsl.language import Pointer, device, widen
from ssdnumba.dsl.ptx.memory import Quad, global_quad
from ssdnumba.dsl.tiles.sequences import NO_ROW, extent_of
from ssdnumba.dsl.tiles.sizes import CHUNK, ceil_div
from ssdnumba.dsl.tiles.tensor import Sequences
from ssdnumba.ops.scan.kernels.arguments import (
    CHUNK_COST,
    DELIVER,
    NOT_PACKED,
    PADDING_CHUNK_COST,
    REPLAY,
    RESUME,
    SEQUENCE_COST,
    STATE_COST,
    STREAM_K,
    SUMMARISE,
    TABLE_ENTRY_BYTES,
    Schedule,
    needs_summaries,
)

NO_SLOT = PADDING = -1


class Cut(NamedTuple):
    chain: int
    chunk: int


class WorkRange(NamedTuple):
    block: int
    begin: Cut
    end: Cut


class Entry(NamedTuple):
    """A sequence that has work. In the table of packed sequences these are its words."""

    start: int
    stop: int
    position: int
    sequence: int  # or PADDING
    initial_row: int
    final_row: int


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
def entry_of(sequences: Sequences, sequence: int) -> Entry:
    """Its position is that without a table. Each sequence before it may end in a partial chunk."""
    _, start, stop, initial_row, final_row, padding = extent_of(sequences, sequence)
    position = CHUNK_COST * (start // CHUNK + sequence)
    return Entry(start, stop, position, PADDING if padding else sequence, initial_row, final_row)


@device
def cost_of(entry: Entry, writes_padding: bool) -> int:
    """0 for a packed sequence that needs nothing done."""
    chunks = ceil_div(entry.stop - entry.start, CHUNK)
    if entry.sequence == PADDING:
        return PADDING_CHUNK_COST * chunks if writes_padding else 0
    if chunks == 0 and entry.final_row == NO_ROW:
        return 0
    states = int(entry.initial_row != NO_ROW) + int(entry.final_row != NO_ROW)
    return CHUNK_COST * chunks + SEQUENCE_COST + STATE_COST * states


@device
def figures_for(schedule: Schedule, line: int, entries: int, longest: int) -> Quad:
    """What `settled` reads."""
    line = max(1, line)
    hands_on = schedule.handover == RESUME and not needs_summaries(longest, schedule.bundles * line // schedule.blocks)
    return line, entries, STREAM_K if hands_on else schedule.handover, 0


@device
def settled(schedule: Schedule) -> Schedule:
    """With the figures from the table, if there is one."""
    if schedule.table == 0:
        return schedule
    line, entries, handover, _ = global_quad(schedule.table)
    positions, blocks = schedule.bundles * line, schedule.blocks
    if schedule.handover == SUMMARISE:
        positions, handover = positions if handover == RESUME else 0, SUMMARISE
    return Schedule(
        blocks, schedule.bundles, 0, line, positions // blocks, positions % blocks, handover, schedule.team,
        entries, schedule.cuts, schedule.table,
    )  # fmt: skip


@device
def entry_address(table: Pointer, index: int) -> Pointer:
    return table + TABLE_ENTRY_BYTES * widen(index + 1)


@device
def _entry_at(schedule: Schedule, sequences: Sequences, index: int) -> Entry:
    if schedule.table == 0:
        return entry_of(sequences, index)
    start, stop, position, sequence = global_quad(entry_address(schedule.table, index))
    initial_row, final_row, _, _ = global_quad(entry_address(schedule.table, index) + 16)
    return Entry(start, stop, position, sequence, initial_row, final_row)


@device
def cut_before(schedule: Schedule, sequences: Sequences, block: int) -> Cut:
    position = block * schedule.per_block + block * schedule.remainder // schedule.blocks
    line, offset = position // schedule.line, position % schedule.line
    if schedule.entries == NOT_PACKED:
        return Cut(schedule.rounds * schedule.blocks + line, offset)
    if offset == 0:
        return Cut(line * schedule.entries, 0)
    index, above = 0, schedule.entries
    while above - index > 1:
        middle = (index + above) >> 1
        if _entry_at(schedule, sequences, middle).position <= offset:
            index = middle
        else:
            above = middle
    entry = _entry_at(schedule, sequences, index)
    chunk = (offset - entry.position) // (PADDING_CHUNK_COST if entry.sequence == PADDING else CHUNK_COST)
    is_inside = chunk < ceil_div(entry.stop - entry.start, CHUNK)
    return Cut(line * schedule.entries + index + int(not is_inside), chunk if is_inside else 0)


@device
def _between_cuts(schedule: Schedule, block: int) -> WorkRange:
    """Each cut of each chain has a block that replays up to it. The others share the chunks before the first cuts."""
    lines, (early, late) = schedule.team, schedule.cuts
    chains = max(1, schedule.entries)  # on a line
    replaying = lines if early == late else 2 * lines
    if block < lines:
        return WorkRange(block, Cut(block * chains, late), Cut((block + 1) * chains, 0))
    if block < replaying:
        return WorkRange(block, Cut((block - lines) * chains, early), Cut((block - lines + 1) * chains - 1, late))
    rank, others = block - replaying, schedule.blocks - replaying
    first, last = rank * lines // others * chains, (rank + 1) * lines // others * chains - 1
    return WorkRange(block, Cut(first, 0), Cut(last, early))


@device
def work_range_of(schedule: Schedule, sequences: Sequences, block: int) -> WorkRange:
    if schedule.cuts[0]:
        return _between_cuts(schedule, block)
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
def _in_teams(schedule: Schedule, line: int, lines: int) -> int:
    if schedule.team == lines:  # as in short calls, where two divisions would show
        return line
    period = lines // schedule.team
    return line % period * schedule.team + line // period


@device
def work_tile_at(schedule: Schedule, sequences: Sequences, work_range: WorkRange, index: int) -> WorkTile:
    chain, handover = _chain_at(schedule, work_range, index), schedule.handover
    if schedule.entries != NOT_PACKED:
        bundle = _in_teams(schedule, chain // schedule.entries, schedule.bundles)
        batch, place = 0, chain % schedule.entries
    else:
        whole, number = schedule.rounds * schedule.blocks, chain
        if chain >= whole:
            number = whole + _in_teams(schedule, chain - whole, sequences.total * schedule.bundles - whole)
        bundle, batch = number % schedule.bundles, number // schedule.bundles
        place = batch
    entry = _entry_at(schedule, sequences, place)
    chunks = ceil_div(entry.stop - entry.start, CHUNK)
    hands_on = chain == work_range.end.chain
    first = work_range.begin.chunk if chain == work_range.begin.chain else 0
    end = work_range.end.chunk if hands_on else chunks
    if schedule.cuts[0]:  # a packed sequence may end before them
        hands_on = work_range.end.chunk > 0
        first, end = min(work_range.begin.chunk, chunks), min(work_range.end.chunk, chunks) if hands_on else chunks
    first_output = end if handover == SUMMARISE else first
    if handover == REPLAY:
        first = 0
    source_row = entry.initial_row if first == 0 else NO_ROW
    source_slot = work_range.block - 1 if first > 0 and handover != SUMMARISE else NO_SLOT
    sink_row = NO_ROW if hands_on else entry.final_row
    sink_slot = work_range.block if hands_on and handover != REPLAY and handover != RESUME else NO_SLOT

    # The block with a chain's end may overwrite the initial state before the block with its start
    # has read it. So the summary also saves a copy, as a work tile with no chunks.
    spare_slot = schedule.blocks + work_range.block
    if handover == SUMMARISE and index == 1:
        first_output, end, sink_slot = 0, 0, spare_slot
    if handover == RESUME and hands_on and source_row != NO_ROW:
        source_slot = spare_slot
    return WorkTile(
        bundle, batch, entry.start, entry.stop, first, first_output, end,
        entry.sequence, source_row, source_slot, sink_row, sink_slot,
    )  # fmt: skip
