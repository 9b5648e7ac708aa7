"""Chooses how the Hopper chunk scan deals its chunks to blocks. `kernels/schedule.py` carries the choice out.

Each candidate gets an estimated time from a few constants that were measured on an H100.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ssdnumba.dsl.tiles.sizes import CHUNK, ceil_div
from ssdnumba.ops.scan.kernels.arguments import DELIVER, REPLAY, RESUME, SEQUENCE_COST, STREAM_K, Schedule
from ssdnumba.ops.scan.kernels.hopper.config import MAX_PAIRED_DSTATE
from ssdnumba.ops.scan.plan.records import head_tile_count, heads_of
from ssdnumba.ops.scan.spec import Problem
from ssdnumba.plan.builder import check_countable

# Microseconds for a block to take one chunk at dstate 128, by the number of its head tiles.
CHUNK_TIME = {1: 0.95, 2: 1.7}
STATE_ONLY_CHUNK_TIME = {1: 0.55, 2: 0.75}
STREAM_K_TIME = 4.0  # the memset, and a state through L2
SUMMARY_TIME = 19.0  # two more launches, and the states through memory
# Blocks that share B and C but read them at different times fetch them again, unless L2 holds them.
L2_BYTES_FOR_B_AND_C = 16 << 20
OUT_OF_SYNC_IN_L2, OUT_OF_SYNC = 1.15, 1.25


class Choice(NamedTuple):
    microseconds: float
    head_tiles: int
    schedule: Schedule
    has_cuts: bool

    def __str__(self) -> str:
        ways = {
            STREAM_K: "states handed on",
            REPLAY: "states recomputed",
            RESUME: "states from summaries",
            DELIVER: "summaries joined",
        }
        cuts = "whole sequences"
        if self.has_cuts:
            cuts = f"stream-K, {ways[self.schedule.handover]} at the cuts"
        return f"{'two head tiles' if self.head_tiles == 2 else 'one head tile'} to a block, {cuts}"


def _schedule(problem: Problem, bundles: int, blocks: int, handover: int, rounds: int = 0) -> Schedule:
    if problem.packed:
        line = problem.seqlen // CHUNK + SEQUENCE_COST * (problem.nseqs + 1)
        positions = bundles * line
    else:
        line = max(1, ceil_div(problem.seqlen, CHUNK))
        positions = (problem.nseqs * bundles - rounds * blocks) * line
    check_countable(bundles * line * (1 if problem.packed else problem.nseqs), "chunks")
    return Schedule(blocks, bundles, rounds, line, positions // blocks, positions % blocks, handover)


def _candidates(
    problem: Problem, head_tiles: int, multiprocessors: int, may_replay: bool, final_only: bool
) -> Iterator[Choice]:
    bundles = head_tile_count(problem) // head_tiles
    lines = bundles if problem.packed else bundles * problem.nseqs
    line = _schedule(problem, bundles, 1, STREAM_K).line
    width = max(1, problem.dstate / MAX_PAIRED_DSTATE)
    state_only = STATE_ONLY_CHUNK_TIME[head_tiles] * width
    full = state_only if final_only else CHUNK_TIME[head_tiles] * width
    shared_bytes = 4 * problem.batch * problem.seqlen * problem.ngroups * problem.dstate
    out_of_sync = OUT_OF_SYNC_IN_L2 if shared_bytes <= L2_BYTES_FOR_B_AND_C else OUT_OF_SYNC

    def choice(time: float, blocks: int, handover: int, rounds: int = 0) -> Choice:
        in_sync = blocks % lines == 0 or lines % blocks == 0
        schedule = _schedule(problem, bundles, blocks, handover, rounds)
        return Choice(time * (1 if in_sync else out_of_sync), head_tiles, schedule, has_cuts=True)

    # Whole lines, in as few rounds as the multiprocessors allow.
    rounds = ceil_div(lines, multiprocessors)
    if not problem.packed:
        for blocks in range(ceil_div(lines, rounds), multiprocessors + 1):
            if lines % blocks == 0:
                yield choice(lines // blocks * line * full, blocks, STREAM_K, lines // blocks)._replace(has_cuts=False)
    elif rounds == 1:
        yield choice(line * full, lines, STREAM_K)._replace(has_cuts=False)

    if lines > multiprocessors:
        # The work ranges keep a whole round to themselves, so no chain is cut twice.
        whole_rounds = 0 if problem.packed else lines // multiprocessors - 1
        yield choice(lines * line / multiprocessors * full + STREAM_K_TIME, multiprocessors, STREAM_K, whole_rounds)
        return
    if final_only and not problem.packed and not problem.options.batch_invariant:
        # Only a work range that hands on is summarised, so each chain gets one more range, past its last chunk.
        per_block = ceil_div(line, multiprocessors // lines)
        ranges = ceil_div(line, per_block) + 1
        check_countable(lines * ranges * per_block, "chunks")
        schedule = Schedule(lines * ranges, bundles, 0, ranges * per_block, per_block, 0, DELIVER)
        yield Choice(per_block * state_only + SUMMARY_TIME, head_tiles, schedule, has_cuts=True)
    for blocks in {lines * min(line, multiprocessors // lines), min(lines * line, multiprocessors)}:
        per_block = ceil_div(lines * line, blocks)
        # The host does not know packed lengths. It assumes the longest, unless only handing on keeps the bits.
        if problem.packed and problem.options.batch_invariant:
            yield choice(max(per_block, line / max(1, problem.nseqs)) * full + STREAM_K_TIME, blocks, STREAM_K)
        if may_replay and blocks % lines == 0 and blocks > lines:
            yield choice((line - per_block) * state_only + per_block * full, blocks, REPLAY)
        if not problem.options.batch_invariant and blocks > lines:
            yield choice(per_block * (state_only + full) + SUMMARY_TIME, blocks, RESUME)


def candidates(problem: Problem, multiprocessors: int, may_replay: bool, final_only: bool = False) -> list[Choice]:
    """Every way that is allowed, the fastest first. Only summaries (`RESUME`, `DELIVER`) change any bit.

    A replay reads the initial state from several blocks, so it is not allowed if a block may
    overwrite that state. `final_only` says that the chunk scan makes nothing but final states.
    """
    pairs = heads_of(problem).head_tiles_per_group % 2 == 0 and problem.dstate <= MAX_PAIRED_DSTATE
    found = [
        choice
        for head_tiles in ((2, 1) if pairs else (1,))
        for choice in _candidates(problem, head_tiles, multiprocessors, may_replay, final_only)
    ]
    return sorted(found, key=lambda choice: (choice.microseconds, choice.has_cuts))


def choose_schedule(problem: Problem, multiprocessors: int, may_replay: bool, final_only: bool) -> Choice:
    return candidates(problem, multiprocessors, may_replay, final_only)[0]
