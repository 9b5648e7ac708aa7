"""How long a chunk scan takes with each choice."""

import math

from ssdnumba.dsl.tiles.sizes import CHUNK, ceil_div
from ssdnumba.ops.scan.kernels.arguments import DELIVER, REPLAY, RESUME, STREAM_K, needs_summaries
from ssdnumba.ops.scan.plan.choices import NO_CUTS, Choice
from ssdnumba.ops.scan.plan.timings import H100, Timings
from ssdnumba.ops.scan.spec import Problem

DOCUMENTS_IN_A_ROW = 4  # a guess
LOPSIDED_FACTOR = 1.5  # by which a packed call may be slower when one sequence has nearly all tokens
OVERLAP_POWER = 12  # blocks and memory hide each other's time, but not wholly where those are close


def expected_microseconds(problem: Problem, choice: Choice, timings: Timings = H100) -> float:
    """The host does not know packed lengths. It goes by those of random cuts, unless the worst are far slower."""
    whole = ceil_div(problem.row_tokens or problem.seqlen, CHUNK)
    if not problem.packed:
        return microseconds(problem, choice, whole, timings)
    count = DOCUMENTS_IN_A_ROW if problem.row_tokens else max(1, problem.nseqs)
    usual = ceil_div(int(whole * (1 + math.log(count))), count)  # about the longest piece that such cuts leave
    lopsided, even = (microseconds(problem, choice, longest, timings) for longest in (whole, usual))
    return max(even, lopsided / LOPSIDED_FACTOR)


def microseconds(problem: Problem, choice: Choice, longest: int, timings: Timings) -> float:
    """If the longest chain has so many chunks."""
    bundling, line = choice.bundling, max(1, ceil_div(problem.seqlen, CHUNK))
    busy, overhead = _slowest_block(problem, choice, line, longest, timings)
    is_out_of_sync = bundling.runs_alone and choice.has_cuts and choice.blocks % choice.lines and choice.cuts == NO_CUTS
    lag = 1 / math.gcd(choice.lines, choice.blocks) if is_out_of_sync else 0  # 1 for teams of one
    waste = timings.replayed_share if choice.handover == REPLAY else timings.memory_out_of_sync_share * lag
    memory = choice.lines // bundling.bundles * line * bundling.memory_time * (1 + waste) - timings.spared_by_l2
    has_launch_before = choice.has_table or (choice.has_cuts and choice.handover == STREAM_K)
    launches = timings.launch + timings.table * has_launch_before + timings.copying * choice.copies_initial_states
    both: float = (busy**OVERLAP_POWER + max(0, memory) ** OVERLAP_POWER) ** (1 / OVERLAP_POWER)
    return launches + (both + overhead) * (1 + timings.out_of_sync_share * lag)


def _slowest_block(problem: Problem, choice: Choice, line: int, longest: int, timings: Timings) -> tuple[float, float]:
    """The time of its work, and what it takes to get the state at a cut."""
    bundling = choice.bundling
    full, state_only, ends = bundling.chunk_time, bundling.state_only_time, bundling.sequence_time
    if choice.cuts != NO_CUTS:
        early, late = choice.cuts
        shared = ceil_div(choice.lines, choice.blocks - choice.lines * (1 if early == late else 2))
        starts = shared * (early * full + timings.start)
        return max(starts, late * state_only + (line - late) * full + timings.start), ends
    if choice.handover == DELIVER:
        return choice.lines * choice.line / choice.blocks * state_only, timings.summaries
    chains = problem.nseqs if problem.packed else 1  # in a line
    share = choice.lines * line / choice.blocks  # in chunks
    balanced = share * full + max(1, choice.lines * chains / choice.blocks) * ends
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
