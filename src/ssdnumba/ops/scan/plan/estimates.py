"""How long a chunk scan takes with each choice."""

import math

from ssdnumba.dsl.tiles.sizes import CHUNK, ceil_div
from ssdnumba.ops.scan.kernels.arguments import DELIVER, REPLAY, RESUME, STREAM_K, needs_summaries
from ssdnumba.ops.scan.plan.choices import NO_CUTS, Choice
from ssdnumba.ops.scan.plan.timings import H100, Timings
from ssdnumba.ops.scan.spec import Problem

EULER = 0.5772
DOCUMENTS_IN_A_ROW = 4  # a guess
LOPSIDED_FACTOR = 1.4  # by which a packed call may be slower when one sequence has nearly all tokens
OVERLAP_POWER = 12  # blocks and memory hide each other's time, but not wholly where those are close


def expected_microseconds(problem: Problem, choice: Choice, timings: Timings = H100) -> float:
    """The host does not know packed lengths. It goes by those of random cuts, unless the worst are far slower."""
    whole = ceil_div(problem.row_tokens or problem.seqlen, CHUNK)
    if not problem.packed:
        return microseconds(problem, choice, whole, timings)
    count = DOCUMENTS_IN_A_ROW if problem.row_tokens else max(1, problem.nseqs)
    usual = int(whole * (math.log(count + 0.5) + EULER) / count)  # the longest piece that random cuts leave, on average
    worst, likely = (microseconds(problem, choice, longest, timings) for longest in (whole, usual))
    return max(likely, worst / LOPSIDED_FACTOR)


def microseconds(problem: Problem, choice: Choice, longest: int, timings: Timings) -> float:
    """If the longest chain has so many chunks."""
    bundling, line = choice.bundling, max(1, ceil_div(problem.seqlen, CHUNK))
    busy, overhead = _slowest_block(problem, choice, line, longest, timings)
    if bundling.memory_time:
        waste = timings.replayed_share if choice.handover == REPLAY else timings.memory_out_of_sync_share * _lag(choice)
        memory = choice.lines // bundling.bundles * line * bundling.memory_time * (1 + waste)
        busy = (busy**OVERLAP_POWER + memory**OVERLAP_POWER) ** (1 / OVERLAP_POWER)
    if choice.has_table:
        overhead += timings.table
    elif choice.has_cuts and choice.handover == STREAM_K:
        overhead += timings.clearing
    return timings.launch + timings.copying * choice.copies_initial_states + busy + overhead


def _lag(choice: Choice) -> float:
    """How far the blocks are out of step: 1 for teams of one."""
    is_in_step = not choice.has_cuts or choice.blocks % choice.lines == 0 or choice.cuts != NO_CUTS
    return 1 / math.gcd(choice.lines, choice.blocks) if choice.bundling.runs_alone and not is_in_step else 0


def _slowest_block(problem: Problem, choice: Choice, line: int, longest: int, timings: Timings) -> tuple[float, float]:
    """The time of its work, and what it takes to get the state at a cut."""
    bundling = choice.bundling
    full, state_only, ends = bundling.chunk_time, bundling.state_only_time, bundling.sequence_time
    if choice.cuts != NO_CUTS:
        early, late = choice.cuts
        shared = ceil_div(choice.lines, choice.blocks - choice.lines * (1 if early == late else 2))
        starts = shared * (early * full + timings.start)
        return max(starts, late * state_only + (line - late) * full + timings.start), ends + timings.shared_cuts
    if choice.handover == DELIVER:
        return choice.lines * choice.line / choice.blocks * state_only, timings.summaries
    chains = problem.nseqs if problem.packed else 1  # in a line
    share = ceil_div(choice.lines * line, choice.blocks)  # in chunks
    balanced = share * full + max(1, choice.lines * chains / choice.blocks) * ends
    balanced *= 1 + timings.out_of_sync_share * _lag(choice)
    if not choice.has_cuts:
        return balanced, 0
    if choice.handover == REPLAY:
        return balanced + min(longest, line - share) * state_only, timings.start
    if choice.handover == RESUME and (not problem.packed or needs_summaries(longest, int(balanced / full))):
        two_chains = timings.two_chains if choice.blocks % choice.lines else 0
        return balanced, min(longest, balanced / full) * state_only + timings.summaries + two_chains
    idle = timings.idle_summaries if choice.handover == RESUME else 0
    waits = longest * full // balanced * timings.handing_on  # a chain passes through that many more blocks
    return max(balanced, longest * full + ends + waits), timings.handing_on + idle
