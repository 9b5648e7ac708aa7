"""The launches of one chunk scan on either backend, and the workspace through which its blocks pass states."""

import functools
from collections.abc import Callable
from typing import TypeVar

from ssdnumba.dsl.language import Address, Kernel
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, ceil_div, round_up
from ssdnumba.dsl.tiles.tensor import ABSENT
from ssdnumba.dtypes import BYTE, FLOAT32, INT32
from ssdnumba.ops.scan.kernels.arguments import (
    DELIVER,
    NOT_PACKED,
    REPLAY,
    RESUME,
    STREAM_K,
    SUMMARISE,
    TABLE_ENTRY_BYTES,
    Carry,
    Documents,
    Snapshots,
    States,
)
from ssdnumba.ops.scan.kernels.config import (
    ClearCounters,
    Combine,
    CombineArguments,
    Counters,
    ListSequences,
    ListSequencesArguments,
)
from ssdnumba.ops.scan.kernels.hopper.config import ChunkScanArguments
from ssdnumba.ops.scan.kernels.portable.config import PortableChunkScanArguments
from ssdnumba.ops.scan.plan import schedule
from ssdnumba.ops.scan.plan.choices import NO_CUTS, Bundling, Choice
from ssdnumba.ops.scan.spec import Problem
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.operand import Operands, tensor_of
from ssdnumba.plan.operation import can_start_early
from ssdnumba.plan.sequences import sequences_of

Arguments = TypeVar("Arguments", ChunkScanArguments, PortableChunkScanArguments)

_FROM_SUMMARIES = (RESUME, DELIVER)
_NO_CARRY = Carry(ABSENT, 0, 0, 0)


def choose(builder: Builder, problem: Problem, operands: Operands, bundlings: list[Bundling]) -> Choice:
    final = operands.get("final_state")
    may_replay = "initial_state" not in operands or final is None or final.address.buffer in builder.results
    # Only the number of chunks counts, so a length not seen before mostly finds its choice made.
    seqlen = problem.seqlen // CHUNK * CHUNK if problem.packed else round_up(problem.seqlen, CHUNK)
    final_only = "out" not in operands and "saved" not in operands
    return schedule.choose_schedule(problem._replace(seqlen=seqlen), tuple(bundlings), may_replay, final_only)


def states_of(builder: Builder, problem: Problem, operands: Operands, choice: Choice) -> States:
    initial, final = tensor_of(operands.get("initial_state")), tensor_of(operands.get("final_state"))
    blocks, handover, head_tiles = choice.blocks, choice.handover, choice.bundling.head_tiles
    if not choice.has_cuts or handover == REPLAY:
        return States(initial, final, _NO_CARRY)
    has_summaries = handover in _FROM_SUMMARIES
    slots = 2 * blocks if has_summaries and "initial_state" in operands else blocks
    states = tensor_of(builder.scratch((slots, head_tiles, TILE, round_up(problem.dstate, TILE)), FLOAT32))
    decays = builder.scratch((slots, head_tiles, 4), FLOAT32).address if has_summaries else 0
    flags = builder.scratch((blocks + 1,), INT32).address
    may_hand_on = problem.packed or not has_summaries  # with packed sequences the GPU decides
    return States(initial, final, Carry(states, decays, flags, flags.moved(4 * blocks) if may_hand_on else 0))


def snapshots_of(operands: Operands, row_tokens: int) -> Snapshots:
    offsets, rows = (
        operands.get("snapshot_offsets", operands.get("checkpoint_offsets")),
        operands.get("checkpoint_indices"),
    )
    states = operands["final_state"] if rows else operands.get("snapshots")
    return Snapshots(
        tensor_of(offsets), tensor_of(rows), states.shape[0] if states else 0, tensor_of(states), row_tokens
    )


def documents_of(operands: Operands, batch: int, seqlen: int) -> Documents:
    """With documents, the initial states are never a pool."""
    rows = sequences_of(operands, batch, seqlen)._replace(offsets=ABSENT, initial_rows=ABSENT)
    return Documents(
        rows, *(operands[name].address if name in operands else 0 for name in ("marks", "document_starts"))
    )


def takes_snapshots(operands: Operands) -> bool:
    return "snapshots" in operands or "checkpoint_indices" in operands


@functools.cache
def _helpers(starts_early: bool, is_packed: bool) -> list[Kernel]:
    """The kernels that some schedules need."""
    return [ClearCounters(starts_early), Combine(starts_early), *[ListSequences(starts_early)] * is_packed]


def _with_copied_initial_states(
    builder: Builder, problem: Problem, operands: Operands, choice: Choice, arguments: Arguments
) -> tuple[Arguments, Arguments]:
    """The arguments of a scan of no tokens, which copies them, and those of the scan that starts from the copies."""
    sequences, states, nseqs = arguments.sequences, arguments.states, problem.nseqs
    copies = tensor_of(builder.scratch((nseqs, *operands["initial_state"].shape[1:]), FLOAT32))
    whole_lines = choice._replace(blocks=choice.lines, handover=STREAM_K, rounds=1, entries=NOT_PACKED, cuts=NO_CUTS)
    copying = arguments._replace(
        schedule=whole_lines.schedule,
        sequences=sequences._replace(tokens=0, offsets=ABSENT, final_rows=ABSENT, final_pool=nseqs),
        states=states._replace(final=copies),
        snapshots=snapshots_of({}, 0),
    )
    sequences = sequences._replace(initial_rows=ABSENT, initial_pool=nseqs)
    return copying, arguments._replace(sequences=sequences, states=states._replace(initial=copies))


def launch_chunk_scan(
    builder: Builder,
    problem: Problem,
    operands: Operands,
    choice: Choice,
    kernel: Kernel,
    arguments: Arguments,
    purpose: str,
    with_prologue: Callable[[Arguments], tuple[object, ...]] = lambda arguments: arguments,
) -> None:
    carry, blocks, starts_early = arguments.states.carry, choice.blocks, can_start_early(builder)
    counters = Counters(carry.flags, blocks + 1 if isinstance(carry.tickets, Address) else 0)
    builder.alternatives += _helpers(starts_early, problem.packed)
    if choice.copies_initial_states:
        copying, arguments = _with_copied_initial_states(builder, problem, operands, choice, arguments)
        builder.launch("the initial states, which the scan may overwrite", kernel, choice.lines, with_prologue(copying))
    if choice.has_table:
        entries = problem.seqlen if problem.row_tokens else problem.nseqs + 1
        table = builder.scratch((entries + 1, TABLE_ENTRY_BYTES), BYTE).address
        arguments = arguments._replace(schedule=arguments.schedule._replace(table=table))
        writes_padding = int(isinstance(arguments.y.address, Address))
        documents = documents_of(operands, problem.nseqs, problem.row_tokens)
        listing = ListSequencesArguments(arguments.schedule, arguments.sequences, writes_padding, counters, documents)
        lister = ListSequences(starts_early, finds_documents=problem.row_tokens > 0)
        builder.launch("each packed sequence's share of the work", lister, 1, listing)
    elif counters.total:
        builder.launch("zeros for the tickets and flags", ClearCounters(starts_early), 1, counters)
    if choice.handover in _FROM_SUMMARIES:
        summary = arguments._replace(
            schedule=arguments.schedule._replace(handover=SUMMARISE),
            states=arguments.states._replace(carry=carry._replace(tickets=0)),
        )
        builder.launch("what each work range adds to the state", kernel, blocks, with_prologue(summary))
        head_tiles, parts = choice.bundling.head_tiles, TILE * round_up(problem.dstate, TILE) // Combine.block_values
        combine, windows = CombineArguments(carry, blocks, head_tiles, parts), ceil_div(blocks, Combine.block_slots)
        builder.launch("the state at each cut", Combine(starts_early), windows * head_tiles * parts, combine)
    builder.launch(purpose, kernel, blocks, with_prologue(arguments))
