"""The schedule's own device code, run on the host: every tile once, and every state from where it was left."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ssdnumba.dtypes import BFLOAT16
from ssdnumba.kernels.arguments import DELIVER, RELAY, RESUME, SUMMARISE, Sequences
from ssdnumba.plan.schedule import candidates
from ssdnumba.problem import Options, Problem
from ssdnumba.tiles.tensor import ABSENT

device_schedule = pytest.importorskip("ssdnumba.kernels.schedule", reason="the CUDA compiler wheels are not installed")


def pieces_by_block(schedule, problem, offsets):
    """Each block's share, and its pieces in order."""
    packed = ABSENT._replace(address=1) if problem.packed else ABSENT
    sequences = Sequences(problem.nseqs, problem.seqlen, packed, ABSENT, ABSENT, problem.nseqs, problem.nseqs)
    with mock.patch("ssdnumba.kernels.sequences.load_integer", lambda _, index: offsets[index]):
        for block in range(schedule.blocks):
            share = device_schedule.share_of(schedule, sequences, block)
            count = device_schedule.piece_count(schedule, sequences, share)
            yield share, [device_schedule.piece_at(schedule, sequences, share, index) for index in range(count)]


def follow(piece, slots):
    """A state is the list of what went into it."""
    if piece.source_slot >= 0:
        state = slots[piece.source_slot]  # a KeyError here is a wait that would never end
    else:
        state = [("initial", piece.source_row)] if piece.source_row >= 0 else []
    return state + [
        (piece.lane, piece.batch, *piece.tokens(tile, False)) for tile in range(piece.first_tile, piece.end_tile)
    ]


def summaries(schedule, problem, offsets):
    slots = {}
    for share, pieces in pieces_by_block(schedule._replace(handover=SUMMARISE), problem, offsets):
        for piece in pieces:
            assert piece.first_output_tile == piece.end_tile
            assert piece.sink_row < 0
            slots[piece.sink_slot] = follow(piece, {})
        if device_schedule.continues(share):
            slots[share.block] = slots[share.block - 1] + slots[share.block]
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
def test_every_tile_is_output_once_and_every_state_is_whole(case, multiprocessors, may_replay):
    problem, offsets = case
    for choice in candidates(problem, multiprocessors, may_replay):
        schedule = choice.schedule
        assert schedule.blocks <= multiprocessors
        assert not (problem.options.batch_invariant and schedule.handover == RESUME)
        slots = summaries(schedule, problem, offsets) if schedule.handover == RESUME else {}
        outputs, finals = Counter(), {}
        for _, pieces in pieces_by_block(schedule, problem, offsets):  # in order of tickets, each to its end
            for index, piece in enumerate(pieces):
                outputs.update(
                    (piece.lane, piece.batch, *piece.tokens(t, False))
                    for t in range(piece.first_output_tile, piece.end_tile)
                )
                if piece.sequence == device_schedule.PADDING:
                    continue
                state = follow(piece, slots)
                assert choice.has_cuts or max(piece.source_slot, piece.sink_slot) < 0
                if piece.sink_slot >= 0:
                    assert all(earlier.source_slot < 0 for earlier in pieces[:index])  # nobody waits behind a wait
                    slots[piece.sink_slot] = state
                elif piece.sink_row >= 0:
                    assert finals.setdefault((piece.lane, piece.sink_row), state) is state
        assert set(outputs.values()) <= {1}
        assert sum(count for *_, count in outputs) == schedule.lanes * problem.batch * problem.seqlen
        for lane in range(schedule.lanes):
            for row in range(problem.nseqs):
                batch, start, stop = (0, offsets[row], offsets[row + 1]) if problem.packed else (row, 0, problem.seqlen)
                tiles = [(lane, batch, token, min(64, stop - token)) for token in range(start, stop, 64)]
                assert finals[lane, row] == [("initial", row), *tiles]


@settings(max_examples=100)
@given(st.integers(1, 3), st.integers(1, 3000), st.integers(1, 6), st.sampled_from([20, 132]))
def test_summaries_alone_give_a_whole_final_state(batch, seqlen, nheads, multiprocessors):
    problem = Problem(batch, seqlen, nheads, 64, 1, 128, batch, BFLOAT16, False, Options())
    found = [choice.schedule for choice in candidates(problem, multiprocessors, True, final_only=True)]
    schedule = next(schedule for schedule in found if schedule.handover == DELIVER)
    slots = summaries(schedule, problem, None)
    last = [piece for _, pieces in pieces_by_block(schedule, problem, None) for piece in pieces]
    assert sorted((piece.sink_row, piece.lane) for piece in last) == list(np.ndindex(batch, schedule.lanes))
    for piece in last:
        initial, *tiles = follow(piece, slots)
        assert initial == ("initial", piece.sink_row)
        expected = [(piece.lane, piece.sink_row, token, min(64, seqlen - token)) for token in range(0, seqlen, 64)]
        assert [tile for tile in tiles if tile[-1] > 0] == expected


@settings(max_examples=300)
@given(st.lists(st.integers(-100, 2500), min_size=2, max_size=8), st.integers(1, 8), st.sampled_from([3, 7, 132]))
def test_bad_offsets_stay_in_bounds_and_no_block_waits_in_vain(offsets, nheads, multiprocessors):
    problem = Problem(1, 2000, nheads, 64, 1, 128, len(offsets) - 1, BFLOAT16, True, Options(batch_invariant=True))
    for choice in candidates(problem, multiprocessors, may_replay=False):
        assert choice.schedule.handover == RELAY
        slots = {}
        for _, pieces in pieces_by_block(choice.schedule, problem, offsets):
            for piece in pieces:
                assert 0 <= piece.lane < choice.schedule.lanes
                assert choice.has_cuts or max(piece.source_slot, piece.sink_slot) < 0
                for _, _, token, count in follow(piece._replace(source_row=-1), slots):
                    assert 0 <= token < token + count <= problem.seqlen
                slots[piece.sink_slot] = []


@pytest.mark.parametrize(("batch", "seqlen", "nheads"), [(4, 4096, 80), (1, 65536, 24), (1, 131072, 8), (3, 8192, 100)])
def test_the_chosen_schedule_fills_the_gpu_evenly(batch, seqlen, nheads):
    problem = Problem(batch, seqlen, nheads, 64, 1, 128, batch, BFLOAT16, False, Options())
    schedule = candidates(problem, 132, may_replay=True)[0].schedule
    tiles = [
        sum(p.end_tile - p.first_output_tile for p in pieces) for _, pieces in pieces_by_block(schedule, problem, None)
    ]
    assert len(tiles) >= 120
    assert max(tiles) - min(tiles) <= 1


def test_ragged_sequences_are_balanced():
    offsets = [0, *sorted(np.random.default_rng(0).integers(0, 32768, 63).tolist()), 32768]
    problem = Problem(1, 32768, 80, 64, 1, 128, 64, BFLOAT16, True, Options())
    schedule = candidates(problem, 132, may_replay=True)[0].schedule
    tiles = [
        sum(p.end_tile - p.first_output_tile for p in pieces)
        for _, pieces in pieces_by_block(schedule, problem, offsets)
    ]
    assert max(tiles) <= 1.2 * sum(tiles) / 132
