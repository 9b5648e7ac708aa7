"""Lists the ways in which the kernels may deal their work to blocks, and picks the one with the least estimate."""

import functools
from collections.abc import Iterable, Iterator

from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, ceil_div
from ssdnumba.ops.scan.kernels.arguments import (
    CHUNK_COST,
    DELIVER,
    NOT_PACKED,
    REPLAY,
    RESUME,
    SEQUENCE_COST,
    STATE_COST,
    STREAM_K,
)
from ssdnumba.ops.scan.plan.choices import NO_CUTS, Bundling, Choice
from ssdnumba.ops.scan.plan.estimates import expected_microseconds
from ssdnumba.ops.scan.plan.records import interval_count
from ssdnumba.ops.scan.spec import Problem
from ssdnumba.plan.builder import check_countable

MOST_SHARED = 4  # chains whose starts one block takes. With more chains, memory sets the time anyway
SHORTEST_SPLIT = 4  # head tiles; below this a block spends most of its time starting and ending
FEW_SEQUENCES = 8  # even if these are all empty, they cost a block little more than a launch to list them would


def _with_teams(resident: int) -> set[int]:
    """Numbers of blocks. A few less may make larger teams."""
    return {resident, resident & -16 or resident}


def _shared_cuts(bundling: Bundling, lines: int, chunks: int) -> tuple[int, tuple[int, int]]:
    """Blocks, and the two chunks at which all lines are cut, or else the one.

    All blocks then end together: those that replay up to a cut, and those that take `shared` lines' starts.
    """
    saved = 1 - bundling.state_only_time / bundling.chunk_time  # by a replay, of a chunk's time
    for replays in range(min(2, (bundling.resident - 1) // lines), 0, -1):
        shared = ceil_div(lines, bundling.resident - replays * lines)
        early = late = int((chunks + saved) / (shared + saved))  # rounded to the side that costs less
        if replays == 2:
            early = int(chunks / (shared + (shared + saved) * saved))
            late = int((chunks + early * saved) / (1 + saved))
        if shared <= MOST_SHARED and 0 < early <= late - replays + 1 and late < chunks:
            return replays * lines + ceil_div(lines, shared), (early, late)
    return 0, NO_CUTS


def _candidates(problem: Problem, bundling: Bundling, may_replay: bool, final_only: bool) -> Iterator[Choice]:
    bundles, resident = bundling.bundles, bundling.resident
    packed, invariant = problem.packed, problem.options.batch_invariant
    if packed:  # in chunks and in positions, the line has only a limit
        lines, line, entries = bundles, interval_count(problem, CHUNK), problem.nseqs + 1
        most = CHUNK_COST * line + (SEQUENCE_COST + 2 * STATE_COST) * problem.nseqs + 1
        if problem.row_tokens:  # every token may be a document
            most += (CHUNK_COST + SEQUENCE_COST) * problem.nseqs * problem.row_tokens
    else:
        lines, entries = bundles * problem.nseqs, NOT_PACKED
        most = line = max(1, ceil_div(problem.seqlen, CHUNK))
    check_countable(lines * most, "chunks")

    def choice(
        blocks: int, handover: int, rounds: int = 0, has_cuts: bool = True, cuts: tuple[int, int] = NO_CUTS
    ) -> Choice:
        # Where states cross cuts, the table's launch stands in for the one that clears the flags.
        may_be_many = problem.nseqs > FEW_SEQUENCES or problem.row_tokens > 0
        has_table = packed and (may_be_many or (has_cuts and handover != REPLAY))
        positions = CHUNK_COST * line if packed and not has_table else most
        copies = handover == REPLAY and not may_replay
        return Choice(has_cuts, bundling, lines, positions, blocks, handover, rounds, entries, has_table, cuts, copies)

    # Whole lines, in as few rounds as the GPU allows.
    rounds = ceil_div(lines, resident)
    if rounds == 1 or (lines % rounds == 0 and not packed):
        yield choice(lines // rounds, STREAM_K, 0 if packed else rounds, has_cuts=False)
    if lines > resident:
        # The work ranges keep a whole round to themselves, so no chain is cut twice.
        for blocks in _with_teams(resident):
            yield choice(blocks, STREAM_K, 0 if packed else lines // blocks - 1)
        return
    if final_only and not packed and not invariant:
        # Only a work range that hands on is summarised, so each chain gets one more range, past its last chunk.
        per_block = ceil_div(line, resident // lines)
        ranges = ceil_div(line, per_block) + 1
        check_countable(lines * ranges * per_block, "chunks")
        yield Choice(True, bundling, lines, ranges * per_block, lines * ranges, DELIVER, 0)
    is_one_chain = bundling.runs_alone and (not packed or (problem.nseqs == 1 and not problem.row_tokens))  # to a line
    sharing, cuts = _shared_cuts(bundling, lines, ceil_div(problem.seqlen, CHUNK)) if is_one_chain else (0, NO_CUTS)
    if sharing:
        yield choice(sharing, REPLAY, cuts=cuts)
    in_step = lines * min(line, resident // lines)
    others = _with_teams(resident) if packed else {resident}
    for blocks in {in_step, *(min(lines * line, each) for each in others if each >= lines)} - {lines}:
        if packed:
            yield choice(blocks, STREAM_K)
        is_outdone = sharing and blocks <= 3 * lines  # by as many cuts at better places
        if (may_replay or is_one_chain) and blocks % lines == 0 and not is_outdone:
            fewest = lines * ceil_div(line, ceil_div(lines * line, blocks))  # more would only replay more
            yield choice(blocks if packed else fewest, REPLAY)
        if not invariant:
            yield choice(blocks, RESUME)


def candidates(
    problem: Problem, bundlings: Iterable[Bundling], may_replay: bool, final_only: bool = False
) -> list[Choice]:
    """Every way that is allowed, the fastest first. Only summaries (`RESUME`, `DELIVER`) change any bit.

    A replay reads the initial state from several blocks. `may_replay` says that no block can overwrite that state,
    and `final_only` that the chunk scan makes nothing but final states.
    """
    found = [choice for bundling in bundlings for choice in _candidates(problem, bundling, may_replay, final_only)]
    return sorted(found, key=lambda choice: expected_microseconds(problem, choice))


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
