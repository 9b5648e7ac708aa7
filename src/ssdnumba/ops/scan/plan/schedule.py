"""Chooses how the kernels deal their work to blocks. `kernels/schedule.py` carries out a chunk scan's choice.

Each candidate gets an estimated time from the constants here and in `bundlings.py`, which were measured on an H100.
"""

import functools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, ceil_div
from ssdnumba.ops.scan.kernels.arguments import (
    CHUNK_COST,
    DELIVER,
    NOT_PACKED,
    REPLAY,
    RESUME,
    SEQUENCE_COST,
    STATES_COST,
    STREAM_K,
    Schedule,
)
from ssdnumba.ops.scan.plan.records import interval_count
from ssdnumba.ops.scan.spec import Problem
from ssdnumba.plan.builder import check_countable

STREAM_K_TIME = 4.0  # clearing the counters, and a state through L2
START_TIME = 0.7  # of a work tile, or of the outputs after a replay
SUMMARY_TIME = 19.0  # two more launches, and the states through memory
TWO_CHAINS_TIME = 8.0  # more, if a work range ends one chain and starts another
# Blocks that read neighbouring heads at different times open memory's pages, and fetch B and C, more often.
OUT_OF_SYNC = 0.2  # of the time, for teams of one
MEMORY_OUT_OF_SYNC = 2.0  # the same, of memory's time
REPLAYED_SHARE = 0.1  # of memory's time, for the chunks that a replay reads again
L2_TIME = 3.0  # that memory is spared, because the last writes stay in L2
NO_CUTS = 0, 0
MOST_SHARED = 4  # chains whose starts one block takes. With more chains, memory sets the time anyway
DEAREST_REPLAY = 0.7  # of a chunk's time. Above this, blocks that share starts cost more than they gain
SHORTEST_SPLIT = 4  # head tiles; below this a block spends most of its time starting and ending
FEW_SEQUENCES = 8  # even if these are all empty, they cost a block little more than a launch to list them would


class Bundling(NamedTuple):
    """One way for a kernel to take the head tiles of a sequence."""

    head_tiles: int  # in a block
    bundles: int
    resident: int  # blocks, on the whole GPU
    chunk_time: float  # microseconds for a block to take one chunk
    state_only_time: float
    mixes_heads: bool = False
    runs_alone: bool = False  # on its multiprocessor. More blocks then cost it nothing, and `OUT_OF_SYNC` shows
    memory_time: float = 0.0  # for one chunk of all bundles, if memory may be slower than the blocks


class Choice(NamedTuple):
    microseconds: float
    has_cuts: bool
    bundling: Bundling
    lines: int
    line: int
    blocks: int
    handover: int
    rounds: int
    entries: int = NOT_PACKED
    has_table: bool = False
    cuts: tuple[int, int] = NO_CUTS

    @property
    def schedule(self) -> Schedule:
        lines = self.lines - self.rounds * self.blocks
        per_block, remainder = divmod(lines * self.line, self.blocks)
        sizes = self.blocks, self.bundling.bundles, self.rounds, self.line, per_block, remainder
        team = lines if self.cuts != NO_CUTS else math.gcd(lines, self.blocks)
        return Schedule(*sizes, self.handover, team, self.entries, self.cuts)

    def __str__(self) -> str:
        ways = {
            STREAM_K: "states handed on",
            REPLAY: "states recomputed",
            RESUME: "states from summaries",
            DELIVER: "summaries joined",
        }
        cuts = "whole sequences"
        if self.has_cuts:
            cuts = f"stream-K, {ways[self.handover]} at the cuts"
        tiles = "two head tiles" if self.bundling.head_tiles == 2 else "one head tile"
        return f"{tiles} to a block{', cut across heads' * self.bundling.mixes_heads}, {cuts}"


def _with_teams(resident: int) -> set[int]:
    """Numbers of blocks. A few less may make larger teams."""
    return {resident, resident & -16 or resident}


def _balanced_cuts(line: int, replays: int, shared: int, replay_cost: float) -> tuple[int, int]:
    """All blocks then end together: those that replay up to a cut, and those that take `shared` chains' starts."""
    saved = 1 - replay_cost  # of a chunk's time
    if replays == 1:
        return (early := int(line / (shared + saved))), early
    early = int(line / (shared + (shared + saved) * saved))
    return early, int((line + early * saved) / (1 + saved))


def _candidates(problem: Problem, bundling: Bundling, may_replay: bool, final_only: bool) -> Iterator[Choice]:
    bundles, resident, state_only = bundling.bundles, bundling.resident, bundling.state_only_time
    full, packed, invariant = bundling.chunk_time, problem.packed, problem.options.batch_invariant
    if packed:  # in chunks this is a guess, and in positions a limit
        lines, line, entries = bundles, interval_count(problem, CHUNK), problem.nseqs + 1
        most = CHUNK_COST * line + (SEQUENCE_COST + STATES_COST) * problem.nseqs + 1
        if problem.row_tokens:  # every token may be a document
            most += (CHUNK_COST + SEQUENCE_COST) * problem.nseqs * problem.row_tokens
    else:
        lines, entries = bundles * problem.nseqs, NOT_PACKED
        most = line = max(1, ceil_div(problem.seqlen, CHUNK))
    check_countable(lines * most, "chunks")

    def choice(
        time: float,
        overhead: float,
        blocks: int,
        handover: int,
        rounds: int = 0,
        has_cuts: bool = True,
        cuts: tuple[int, int] = NO_CUTS,
    ) -> Choice:
        """`time` is that of the slowest block's chunks."""
        is_out_of_sync = bundling.runs_alone and has_cuts and blocks % lines and cuts == NO_CUTS
        lag = 1 / math.gcd(lines, blocks) if is_out_of_sync else 0  # 1 for teams of one
        waste = REPLAYED_SHARE if handover == REPLAY else MEMORY_OUT_OF_SYNC * lag
        memory_time = lines // bundles * line * bundling.memory_time * (1 + waste)
        time = (max(time, memory_time - L2_TIME) + overhead) * (1 + OUT_OF_SYNC * lag)
        # Where states cross cuts, the table's launch stands in for the one that clears the flags.
        may_be_many = problem.nseqs > FEW_SEQUENCES or problem.row_tokens > 0
        has_table = packed and (may_be_many or (has_cuts and handover != REPLAY))
        positions = CHUNK_COST * line if packed and not has_table else most
        return Choice(time, has_cuts, bundling, lines, positions, blocks, handover, rounds, entries, has_table, cuts)

    # Whole lines, in as few rounds as the GPU allows.
    rounds = ceil_div(lines, resident)
    if rounds == 1 or (lines % rounds == 0 and not packed):
        yield choice(rounds * line * full, 0, lines // rounds, STREAM_K, 0 if packed else rounds, has_cuts=False)
    if lines > resident:
        # The work ranges keep a whole round to themselves, so no chain is cut twice.
        for blocks in _with_teams(resident):
            whole_rounds = 0 if packed else lines // blocks - 1
            yield choice(lines * line / blocks * full, STREAM_K_TIME, blocks, STREAM_K, whole_rounds)
        return
    if final_only and not packed and not invariant:
        # Only a work range that hands on is summarised, so each chain gets one more range, past its last chunk.
        per_block = ceil_div(line, resident // lines)
        ranges = ceil_div(line, per_block) + 1
        check_countable(lines * ranges * per_block, "chunks")
        time = per_block * state_only + SUMMARY_TIME
        yield Choice(time, True, bundling, lines, ranges * per_block, lines * ranges, DELIVER, 0)
    may_cut_unevenly = may_replay and bundling.runs_alone and not packed and state_only < DEAREST_REPLAY * full
    for replays in range(1, min(2, (resident - 1) // lines) + 1) if may_cut_unevenly else ():
        shared = ceil_div(lines, resident - replays * lines)
        early, late = cuts = _balanced_cuts(line, replays, shared, state_only / full)
        if shared <= MOST_SHARED and 0 < early <= late - replays + 1 and late < line:
            time = max(shared * (early * full + START_TIME) - START_TIME, late * state_only + (line - late) * full)
            yield choice(time, START_TIME, replays * lines + ceil_div(lines, shared), REPLAY, cuts=cuts)
    for blocks in {lines * min(line, resident // lines), min(lines * line, resident)} - {lines}:
        per_block = ceil_div(lines * line, blocks)
        # The host does not know packed lengths. It assumes the longest, unless only handing on keeps the bits.
        if packed and invariant:
            yield choice(max(per_block, line / max(1, problem.nseqs)) * full, STREAM_K_TIME, blocks, STREAM_K)
        if may_replay and blocks % lines == 0:
            fewest = blocks if packed else lines * ceil_div(line, per_block)  # more would only replay more
            yield choice((line - per_block) * state_only + per_block * full, START_TIME, fewest, REPLAY)
        if not invariant:
            overhead = SUMMARY_TIME + (TWO_CHAINS_TIME if blocks % lines and not packed else 0)
            yield choice(per_block * full, per_block * state_only + overhead, blocks, RESUME)


def candidates(
    problem: Problem, bundlings: Iterable[Bundling], may_replay: bool, final_only: bool = False
) -> list[Choice]:
    """Every way that is allowed, the fastest first. Only summaries (`RESUME`, `DELIVER`) change any bit.

    A replay reads the initial state from several blocks, so it is not allowed if a block may
    overwrite that state. `final_only` says that the chunk scan makes nothing but final states.
    """
    found = [choice for bundling in bundlings for choice in _candidates(problem, bundling, may_replay, final_only)]
    return sorted(found, key=operator.itemgetter(0, 1))


def choose_shares(tasks: int, dstate: int, widest: int, head_tiles: int, resident: int) -> tuple[int, int]:
    """The width of a part of dstate, and the splits of a group's head tiles, for the gradients of B and C.

    With few intervals, splits fill the GPU, and their gradients are added afterwards. With fewer still, so do parts.
    """
    blocks = max(1, tasks * ceil_div(dstate, widest))
    splits = ceil_div(head_tiles, max(SHORTEST_SPLIT, ceil_div(head_tiles, max(1, resident // blocks))))
    return TILE if dstate <= TILE or 2 * blocks * splits <= resident else widest, splits


@functools.lru_cache(4096)
def choose_schedule(problem: Problem, bundlings: tuple[Bundling, ...], may_replay: bool, final_only: bool) -> Choice:
    return candidates(problem, bundlings, may_replay, final_only)[0]
