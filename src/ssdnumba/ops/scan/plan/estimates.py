"""How long a chunk scan takes with each choice."""

import math

from ssdnumba.dsl.tiles.sizes import CHUNK, ceil_div
from ssdnumba.ops.scan.kernels.arguments import DELIVER, REPLAY, RESUME, STREAM_K, needs_summaries
from ssdnumba.ops.scan.plan.choices import NO_CUTS, Choice, chunks_in_line
from ssdnumba.ops.scan.plan.timings import H100, Timings
from ssdnumba.ops.scan.spec import Problem

DOCUMENTS_IN_A_ROW = 4  # a guess
LOPSIDED_SHARE = 0.25  # of packed calls, in which one sequence is taken to have nearly all tokens


def expected_microseconds(problem: Problem, choice: Choice, timings: Timings = H100) -> float:
    """The host does not know packed lengths. It weighs those of random cuts against the worst."""
    line = chunks_in_line(problem)
    if not problem.packed:
        return microseconds(problem, choice, line, timings)
    whole = ceil_div(problem.row_tokens or problem.seqlen, CHUNK)
    count = DOCUMENTS_IN_A_ROW if problem.row_tokens else max(1, problem.nseqs)
    usual = ceil_div(int(whole * (1 + math.log(count))), count)  # about the longest piece that such cuts leave
    lopsided, even = (microseconds(problem, choice, longest, timings) for longest in (whole, usual))
    return LOPSIDED_SHARE * lopsided + (1 - LOPSIDED_SHARE) * even


def microseconds(problem: Problem, choice: Choice, longest: int, timings: Timings) -> float:
    """If the longest chain has so many chunks."""
    bundling, line = choice.bundling, chunks_in_line(problem)
    busy, overhead = _slowest_block(problem, choice, line, longest, timings)
    is_out_of_sync = bundling.runs_alone and choice.has_cuts and choice.blocks % choice.lines and choice.cuts == NO_CUTS
    lag = 1 / math.gcd(choice.lines, choice.blocks) if is_out_of_sync else 0  # 1 for teams of one
    waste = timings.replayed_share if choice.handover == REPLAY else timings.memory_out_of_sync_share * lag
    memory = choice.lines // bundling.bundles * line * bundling.memory_time * (1 + waste) - timings.spared_by_l2
    has_launch_before = choice.has_table or (choice.has_cuts and choice.handover == STREAM_K)
    launches = timings.launch + timings.table * has_launch_before + timings.copying * choice.copies_initial_states
    return launches + (max(busy, memory) + overhead) * (1 + timings.out_of_sync_share * lag)


def _slowest_block(problem: Problem, choice: Choice, line: int, longest: int, timings: Timings) -> tuple[float, float]:
    """The time of its chunks, and what it takes to get the state at a cut."""
    full, state_only = choice.bundling.chunk_time, choice.bundling.state_only_time
    share = choice.lines * line / choice.blocks  # in chunks
    if not choice.has_cuts:
        return share * full, 0
    if choice.cuts != NO_CUTS:
        early, late = choice.cuts
        shared = ceil_div(choice.lines, choice.blocks - choice.lines * (1 if early == late else 2))
        starts = shared * (early * full + timings.start) - timings.start
        return max(starts, late * state_only + (line - late) * full), timings.start
    if choice.handover == DELIVER:
        return choice.lines * choice.line / choice.blocks * state_only, timings.summaries
    whole = math.ceil(share)
    if choice.handover == REPLAY:
        return max(0, longest - whole) * state_only + whole * full, timings.start
    if choice.handover == RESUME and (not problem.packed or needs_summaries(longest, whole)):
        ends_a_chain = choice.blocks % choice.lines and not problem.packed
        return whole * full, whole * state_only + timings.summaries + (timings.two_chains if ends_a_chain else 0)
    return max(share, longest) * full, timings.handing_on + (timings.idle_summaries if choice.handover == RESUME else 0)
