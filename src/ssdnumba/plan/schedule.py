"""Chooses how the Hopper sweep deals its tiles to blocks. `kernels.schedule` carries the choice out.

Each candidate gets an estimated time from a few constants that were measured on an H100.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ssdnumba.kernels.arguments import DELIVER, RELAY, REPLAY, RESUME, SEQUENCE_COST, Schedule
from ssdnumba.kernels.hopper.config import MAX_PAIRED_DSTATE
from ssdnumba.plan.plan import check_countable
from ssdnumba.plan.records import heads_of, strip_count
from ssdnumba.problem import Problem
from ssdnumba.tiles.sizes import TILE, ceil_div

# Microseconds for a block to take one tile at dstate 128, by the number of its strips.
TILE_TIME = {1: 0.95, 2: 1.7}
STATE_ONLY_TILE_TIME = {1: 0.55, 2: 0.75}
RELAY_TIME = 4.0  # the memset, and a state through L2
SUMMARY_TIME = 19.0  # two more launches, and the states through memory
# Blocks that share B and C but read them at different times fetch them again, unless L2 holds them.
L2_BYTES_FOR_B_AND_C = 16 << 20
OUT_OF_STEP_IN_L2, OUT_OF_STEP = 1.15, 1.25


class Choice(NamedTuple):
    microseconds: float
    strips: int
    schedule: Schedule
    has_cuts: bool

    def __str__(self) -> str:
        ways = {
            RELAY: "states relayed",
            REPLAY: "states recomputed",
            RESUME: "states from summaries",
            DELIVER: "summaries joined",
        }
        cuts = "whole sequences"
        if self.has_cuts:
            cuts = f"equal shares of the tiles, {ways[self.schedule.handover]} at the cuts"
        return f"{'two strips' if self.strips == 2 else 'one strip'} to a block, {cuts}"


def _schedule(problem: Problem, lanes: int, blocks: int, handover: int, rounds: int = 0) -> Schedule:
    if problem.packed:
        line = problem.seqlen // TILE + SEQUENCE_COST * (problem.nseqs + 1)
        positions = lanes * line
    else:
        line = max(1, ceil_div(problem.seqlen, TILE))
        positions = (problem.nseqs * lanes - rounds * blocks) * line
    check_countable(lanes * line * (1 if problem.packed else problem.nseqs), "tiles")
    return Schedule(blocks, lanes, rounds, line, positions // blocks, positions % blocks, handover)


def _candidates(
    problem: Problem, strips: int, multiprocessors: int, may_replay: bool, final_only: bool
) -> Iterator[Choice]:
    lanes = strip_count(problem) // strips
    lines = lanes if problem.packed else lanes * problem.nseqs
    line = _schedule(problem, lanes, 1, RELAY).line
    width = max(1, problem.dstate / MAX_PAIRED_DSTATE)
    state_only = STATE_ONLY_TILE_TIME[strips] * width
    full = state_only if final_only else TILE_TIME[strips] * width
    shared_bytes = 4 * problem.batch * problem.seqlen * problem.ngroups * problem.dstate
    out_of_step = OUT_OF_STEP_IN_L2 if shared_bytes <= L2_BYTES_FOR_B_AND_C else OUT_OF_STEP

    def choice(time: float, blocks: int, handover: int, rounds: int = 0) -> Choice:
        in_step = blocks % lines == 0 or lines % blocks == 0
        schedule = _schedule(problem, lanes, blocks, handover, rounds)
        return Choice(time * (1 if in_step else out_of_step), strips, schedule, has_cuts=True)

    # Whole lines, in as few rounds as the multiprocessors allow.
    rounds = ceil_div(lines, multiprocessors)
    if not problem.packed:
        for blocks in range(ceil_div(lines, rounds), multiprocessors + 1):
            if lines % blocks == 0:
                yield choice(lines // blocks * line * full, blocks, RELAY, lines // blocks)._replace(has_cuts=False)
    elif rounds == 1:
        yield choice(line * full, lines, RELAY)._replace(has_cuts=False)

    if lines > multiprocessors:
        # The equal shares keep a whole round to themselves, so no chain is cut twice.
        whole_rounds = 0 if problem.packed else lines // multiprocessors - 1
        yield choice(lines * line / multiprocessors * full + RELAY_TIME, multiprocessors, RELAY, whole_rounds)
        return
    if final_only and not problem.packed and not problem.options.batch_invariant:
        # Only a share that hands on is summarised, so each chain gets one more share, past its last tile.
        share = ceil_div(line, multiprocessors // lines)
        shares = ceil_div(line, share) + 1
        check_countable(lines * shares * share, "tiles")
        schedule = Schedule(lines * shares, lanes, 0, shares * share, share, 0, DELIVER)
        yield Choice(share * state_only + SUMMARY_TIME, strips, schedule, has_cuts=True)
    for blocks in {lines * min(line, multiprocessors // lines), min(lines * line, multiprocessors)}:
        share = ceil_div(lines * line, blocks)
        # The host does not know packed lengths. It assumes the longest, unless only a relay keeps the bits.
        if problem.packed and problem.options.batch_invariant:
            yield choice(max(share, line / max(1, problem.nseqs)) * full + RELAY_TIME, blocks, RELAY)
        if may_replay and blocks % lines == 0 and blocks > lines:
            yield choice((line - share) * state_only + share * full, blocks, REPLAY)
        if not problem.options.batch_invariant and blocks > lines:
            yield choice(share * (state_only + full) + SUMMARY_TIME, blocks, RESUME)


def candidates(problem: Problem, multiprocessors: int, may_replay: bool, final_only: bool = False) -> list[Choice]:
    """Every way that is allowed, the fastest first. Only summaries (`RESUME`, `DELIVER`) change any bit.

    A replay reads the initial state from several blocks, so it is not allowed if a block may
    overwrite that state. `final_only` says that the sweep makes nothing but final states.
    """
    pairs = heads_of(problem).strips_per_group % 2 == 0 and problem.dstate <= MAX_PAIRED_DSTATE
    found = [
        choice
        for strips in ((2, 1) if pairs else (1,))
        for choice in _candidates(problem, strips, multiprocessors, may_replay, final_only)
    ]
    return sorted(found, key=lambda choice: (choice.microseconds, choice.has_cuts))


def choose_schedule(problem: Problem, multiprocessors: int, may_replay: bool, final_only: bool) -> Choice:
    return candidates(problem, multiprocessors, may_replay, final_only)[0]
