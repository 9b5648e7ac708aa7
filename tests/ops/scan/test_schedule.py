"""The schedule's own device code, run on the host: every chunk once, and every state from where it was left."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssdnumba.dsl.tiles.sizes import ceil_div
from ssdnumba.dsl.tiles.tensor import ABSENT, Sequences
from ssdnumba.dtypes import BFLOAT16
from ssdnumba.ops.scan.kernels.arguments import DELIVER, REPLAY, RESUME, STREAM_K, SUMMARISE
from ssdnumba.ops.scan.plan import schedule as planner
from ssdnumba.ops.scan.plan.bundlings import hopper_bundlings
from ssdnumba.ops.scan.spec import Options, Problem
from ssdnumba.runtime.driver import Gpu

device_schedule = pytest.importorskip(
    "ssdnumba.ops.scan.kernels.schedule", reason="the CUDA compiler wheels are not installed"
)
TABLE = 1 << 20  # an address


def candidates(problem, multiprocessors, may_replay, final_only=False):
    bundlings = hopper_bundlings(problem, Gpu("any", (9, 0), multiprocessors), ("x", "out"), may_mix=False)
    return planner.candidates(problem, bundlings, may_replay, final_only)


def table_of(schedule, sequences):
    """What `list_sequences` writes, as quads by address."""
    quads, line, count, longest = {}, 0, 0, 0
    for sequence in range(sequences.total + 1):
        entry = device_schedule.entry_of(sequences, sequence)
        if cost := device_schedule.cost_of(entry, writes_padding=True):
            position, line = line, min(line + cost, schedule.line)
            address, words = (
                device_schedule.entry_address(TABLE, count),
                entry._replace(position=line if line == schedule.line else position),
            )
            quads[address], quads[address + 16], count = words[:4], (*words[4:], 0, 0), count + 1
            longest = max(longest, cost * (entry.sequence != device_schedule.PADDING))
    return quads | {TABLE: device_schedule.figures_for(schedule, line, count, longest)}


def work_by_block(choice, problem, offsets, summarises=False, has_states=True):
    """Each block's work range, and its work tiles in order."""
    packed, pool = ABSENT._replace(address=1) if problem.packed else ABSENT, problem.nseqs * has_states
    sequences, schedule = Sequences(problem.nseqs, problem.seqlen, packed, ABSENT, ABSENT, pool, pool), choice.schedule
    with mock.patch("ssdnumba.dsl.tiles.sequences.load_integer", lambda _, index: offsets[index]):
        table = table_of(schedule, sequences) if choice.has_table else {}
        handover = SUMMARISE if summarises else schedule.handover
        with mock.patch.object(device_schedule, "global_quad", table.get):
            schedule = device_schedule.settled(schedule._replace(table=TABLE * choice.has_table, handover=handover))
            for block in range(schedule.blocks):
                work_range = device_schedule.work_range_of(schedule, sequences, block)
                indices = range(device_schedule.work_tile_count(schedule, sequences, work_range))
                yield work_range, [device_schedule.work_tile_at(schedule, sequences, work_range, i) for i in indices]


def follow(work, slots):
    """A state is the list of what went into it."""
    if work.source_slot >= 0:
        state = slots[work.source_slot]  # a KeyError here is a wait that would never end
    else:
        state = [("initial", work.source_row)] if work.source_row >= 0 else []
    return state + [
        (work.bundle, work.batch, *work.tokens(chunk, False)) for chunk in range(work.first_chunk, work.end_chunk)
    ]


def summaries(choice, problem, offsets):
    slots = {}
    for work_range, work_tiles in work_by_block(choice, problem, offsets, summarises=True):
        for work in work_tiles:
            assert work.first_output_chunk == work.end_chunk
            assert work.sink_row < 0
            slots[work.sink_slot] = follow(work, {})
        if device_schedule.continues(work_range):
            slots[work_range.block] = slots[work_range.block - 1] + slots[work_range.block]
    return slots


@st.composite
def problems(draw):
    lengths = draw(st.lists(st.one_of(st.integers(0, 130), st.integers(0, 3000)), min_size=1, max_size=12))
    packed, nheads = draw(st.booleans()), draw(st.integers(1, 12))
    options = Options(batch_invariant=draw(st.booleans()))
    if packed:
        offsets = [0, *np.cumsum(lengths).tolist()]
        seqlen = max(1, offsets[-1] + draw(st.sampled_from([0, 0, 200])))
        return Problem(1, seqlen, nheads, 64, 1, 128, len(lengths), BFLOAT16, True, options), offsets
    return Problem(len(lengths), max(1, lengths[0]), nheads, 64, 1, 128, len(lengths), BFLOAT16, False, options), None


@settings(max_examples=300)
@given(problems(), st.sampled_from([1, 2, 5, 16, 114, 132]), st.booleans())
def test_every_chunk_is_output_once_and_every_state_is_whole(case, multiprocessors, may_replay):
    problem, offsets = case
    for choice in candidates(problem, multiprocessors, may_replay):
        schedule = choice.schedule
        assert schedule.blocks <= multiprocessors
        assert not (problem.options.batch_invariant and schedule.handover == RESUME)
        slots = summaries(choice, problem, offsets) if schedule.handover == RESUME else {}
        outputs, finals = Counter(), {}
        for _, work_tiles in work_by_block(choice, problem, offsets):  # in order of tickets, each to its end
            for index, work in enumerate(work_tiles):
                outputs.update(
                    (work.bundle, work.batch, *work.tokens(t, False))
                    for t in range(work.first_output_chunk, work.end_chunk)
                )
                if work.sequence == device_schedule.PADDING:
                    continue
                state = follow(work, slots)
                assert choice.has_cuts or max(work.source_slot, work.sink_slot) < 0
                if work.sink_slot >= 0:
                    assert all(earlier.source_slot < 0 for earlier in work_tiles[:index])  # nobody waits behind a wait
                    slots[work.sink_slot] = state
                elif work.sink_row >= 0:
                    assert finals.setdefault((work.bundle, work.sink_row), state) is state
        assert set(outputs.values()) <= {1}
        assert sum(count for *_, count in outputs) == schedule.bundles * problem.batch * problem.seqlen
        for bundle in range(schedule.bundles):
            for row in range(problem.nseqs):
                batch, start, stop = (0, offsets[row], offsets[row + 1]) if problem.packed else (row, 0, problem.seqlen)
                chunks = [(bundle, batch, token, min(64, stop - token)) for token in range(start, stop, 64)]
                assert finals[bundle, row] == [("initial", row), *chunks]


@settings(max_examples=100)
@given(st.integers(1, 3), st.integers(1, 3000), st.integers(1, 6), st.sampled_from([20, 132]))
def test_summaries_alone_give_a_whole_final_state(batch, seqlen, nheads, multiprocessors):
    problem = Problem(batch, seqlen, nheads, 64, 1, 128, batch, BFLOAT16, False, Options())
    choice = next(
        each for each in candidates(problem, multiprocessors, True, final_only=True) if each.handover == DELIVER
    )
    slots = summaries(choice, problem, None)
    last = [work for _, work_tiles in work_by_block(choice, problem, None) for work in work_tiles]
    assert sorted((work.sink_row, work.bundle) for work in last) == list(np.ndindex(batch, choice.bundling.bundles))
    for work in last:
        initial, *chunks = follow(work, slots)
        assert initial == ("initial", work.sink_row)
        expected = [(work.bundle, work.sink_row, token, min(64, seqlen - token)) for token in range(0, seqlen, 64)]
        assert [chunk for chunk in chunks if chunk[-1] > 0] == expected


@settings(max_examples=300)
@given(st.lists(st.integers(-100, 2500), min_size=2, max_size=8), st.integers(1, 8), st.sampled_from([3, 7, 132]))
def test_bad_offsets_stay_in_bounds_and_no_block_waits_in_vain(offsets, nheads, multiprocessors):
    problem = Problem(1, 2000, nheads, 64, 1, 128, len(offsets) - 1, BFLOAT16, True, Options(batch_invariant=True))
    for choice in candidates(problem, multiprocessors, may_replay=True):
        slots = {}
        for _, work_tiles in work_by_block(choice, problem, offsets):
            for work in work_tiles:
                assert 0 <= work.bundle < choice.schedule.bundles
                assert choice.has_cuts or max(work.source_slot, work.sink_slot) < 0
                for _, _, token, count in follow(work._replace(source_row=-1), slots):
                    assert 0 <= token < token + count <= problem.seqlen
                slots[work.sink_slot] = []


@pytest.mark.parametrize(("batch", "seqlen", "nheads"), [(4, 4096, 80), (1, 65536, 24), (1, 131072, 8), (3, 8192, 100)])
def test_the_chosen_schedule_fills_the_gpu_evenly(batch, seqlen, nheads):
    problem = Problem(batch, seqlen, nheads, 64, 1, 128, batch, BFLOAT16, False, Options())
    choice = candidates(problem, 132, may_replay=True)[0]
    chunks = [
        sum(p.end_chunk - p.first_output_chunk for p in work_tiles)
        for _, work_tiles in work_by_block(choice, problem, None)
    ]
    assert len(chunks) >= 120
    assert max(chunks) - min(chunks) <= 1


def test_ragged_sequences_are_balanced():
    offsets = [0, *sorted(np.random.default_rng(0).integers(0, 32768, 63).tolist()), 32768]
    problem = Problem(1, 32768, 80, 64, 1, 128, 64, BFLOAT16, True, Options())
    choice = candidates(problem, 132, may_replay=True)[0]
    # On an H100, a work tile that loads and stores a state takes as long as five more chunks.
    chunks = [
        sum(p.end_chunk - p.first_output_chunk + 5 for p in work_tiles)
        for _, work_tiles in work_by_block(choice, problem, offsets)
    ]
    assert max(chunks) <= 1.1 * sum(chunks) / 132


@pytest.mark.parametrize(
    ("lengths", "needs_summaries"),
    [([32000, 768], True), ([30268] + [5] * 500, False), ([4096] * 8 + [0] * 504, False), ([0] * 512, False)],
)
def test_packed_sequences_cost_what_their_tokens_cost(lengths, needs_summaries):
    offsets = [0, *np.cumsum(lengths).tolist()]
    problem = Problem(1, 32768, 80, 64, 1, 128, len(lengths), BFLOAT16, True, Options())
    choice = next(each for each in candidates(problem, 132, may_replay=True) if each.handover == RESUME)
    blocks = [work_tiles for _, work_tiles in work_by_block(choice, problem, offsets, has_states=False)]
    assert all(work.end_chunk > work.first_chunk for work_tiles in blocks for work in work_tiles)
    # Starting a work tile takes about as long as a chunk.
    chunks = [sum(work.end_chunk - work.first_chunk + 1 for work in work_tiles) for work_tiles in blocks]
    assert max(chunks) <= 1.15 * sum(chunks) / 132
    assert bool(summaries(choice, problem, offsets)) == needs_summaries


@pytest.mark.parametrize(("nseqs", "seqlen", "has_table"), [(2, 256, False), (100, 256, True), (2, 32768, True)])
def test_a_small_packed_call_needs_no_table(nseqs, seqlen, has_table):
    problem = Problem(1, seqlen, 64, 64, 1, 128, nseqs, BFLOAT16, True, Options())
    assert candidates(problem, 132, may_replay=True)[0].has_table == has_table


@pytest.mark.parametrize(
    ("batch", "nheads", "headdim", "dstate"), [(1, 48, 64, 128), (1, 64, 64, 128), (1, 80, 64, 128), (2, 24, 128, 256)]
)
def test_blocks_without_a_chain_shorten_the_others(batch, nheads, headdim, dstate):
    problem = Problem(batch, 4096, nheads, headdim, 1, dstate, batch, BFLOAT16, False, Options(batch_invariant=True))
    choice = candidates(problem, 132, may_replay=True)[0]
    full, state_only = choice.bundling.chunk_time, choice.bundling.state_only_time
    times = [
        sum((w.end_chunk - w.first_output_chunk) * full + w.first_output_chunk * state_only for w in work_tiles)
        for _, work_tiles in work_by_block(choice, problem, None)
    ]
    assert len(times) >= 120
    assert 0.9 * max(times) < np.mean(times) <= max(times) < 0.9 * 64 * full


@given(st.integers(0, 3000), st.integers(2, 9), st.integers(10, 20))
def test_cuts_that_all_chains_share_fit_one_packed_sequence_of_any_length(length, nheads, multiprocessors):
    problem = Problem(1, 3000, nheads, 64, 1, 128, 1, BFLOAT16, True, Options())
    for choice in candidates(problem, multiprocessors, may_replay=False):
        assert choice.copies_initial_states == (choice.handover == REPLAY)
        for _, work_tiles in work_by_block(choice, problem, [0, length]):
            for work in work_tiles:  # or the block's roles would count different chunks, and hang
                assert work.first_chunk <= work.first_output_chunk <= work.end_chunk
                assert work.end_chunk <= ceil_div(work.stop - work.start, 64)


@pytest.mark.parametrize(
    ("nseqs", "seqlen", "head_tiles", "handover"),
    [(1, 8192, 1, REPLAY), (6, 8192, 1, STREAM_K), (16, 8192, 2, RESUME), (30, 4096, 2, STREAM_K)],
)
def test_a_servers_prefills_keep_the_schedules_that_were_timed(nseqs, seqlen, head_tiles, handover):
    problem = Problem(1, seqlen, 80, 64, 1, 128, nseqs, BFLOAT16, True, Options())
    operands = "x", "out", "initial_state", "final_state"
    bundlings = hopper_bundlings(problem, Gpu("any", (9, 0), 132), operands, may_mix=False)
    choice = planner.candidates(problem, bundlings, may_replay=False)[0]
    assert (choice.bundling.head_tiles, choice.handover) == (head_tiles, handover)
