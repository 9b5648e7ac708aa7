"""Plans a chunk scan on the Hopper backend."""

from ssdnumba.dsl.language import ELEMENTS
from ssdnumba.dsl.tiles.sizes import TILE, round_up
from ssdnumba.dsl.tiles.tensor import ABSENT
from ssdnumba.dtypes import FLOAT32, INT32, DType
from ssdnumba.layout import ALIGNMENT
from ssdnumba.ops.scan.kernels.arguments import DELIVER, NO_INTERVALS, RESUME, STREAM_K, SUMMARISE, Carry, Intervals
from ssdnumba.ops.scan.kernels.config import Combine, CombineArguments
from ssdnumba.ops.scan.kernels.hopper.config import ChunkScan, ChunkScanArguments, Maps
from ssdnumba.ops.scan.plan import schedule
from ssdnumba.ops.scan.plan.records import dt_params_of, heads_of
from ssdnumba.ops.scan.spec import Problem
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.copies import copy, repacked, scratch_along
from ssdnumba.plan.operand import Operand, Operands, tensor_of
from ssdnumba.plan.sequences import sequences_of
from ssdnumba.plan.tensor_maps import CHANNEL_AXIS, TOKEN_AXIS, tensor_map, tma_can_read
from ssdnumba.runtime.launches import Clear

TILED_INPUTS = ("x", "B", "C", "z")
FROM_SUMMARIES = (RESUME, DELIVER)


def _input_axis(problem: Problem, operands: Operands) -> int:
    """The dense axis that leaves the least to repack."""

    def to_repack(axis: int) -> int:
        return sum(
            operands[name].size for name in TILED_INPUTS if name in operands and not tma_can_read(operands[name], axis)
        )

    return CHANNEL_AXIS if problem.packed else min((CHANNEL_AXIS, TOKEN_AXIS), key=to_repack)


def _carry(builder: Builder, kernel: ChunkScan, choice: schedule.Choice, has_initial_state: bool) -> Carry:
    blocks, handover = choice.schedule.blocks, choice.schedule.handover
    if not choice.has_cuts or handover not in (STREAM_K, *FROM_SUMMARIES):
        return Carry(ABSENT, 0, 0, 0)
    slots = 2 * blocks if handover in FROM_SUMMARIES and has_initial_state else blocks
    states = tensor_of(builder.scratch((slots, kernel.head_tiles, TILE, kernel.dstate), FLOAT32))
    counters = builder.scratch((blocks + 1,), INT32)
    if handover in FROM_SUMMARIES:
        return Carry(states, builder.scratch((slots, kernel.head_tiles), FLOAT32).address, counters.address, 0)
    builder.launches.append(Clear("tickets and flags", counters.address, counters.size * INT32.itemsize))
    return Carry(states, 0, counters.address, counters.indexed(blocks).address)


def readable(builder: Builder, name: str, operand: Operand, dtype: DType, axis: int) -> Operand:
    """The operand itself if TMA can read it, and else a copy."""
    if operand.dtype == dtype and tma_can_read(operand, axis):
        return operand
    return repacked(builder, name, operand, dtype, axis)


def plan_chunk_scan(
    builder: Builder, problem: Problem, operands: Operands, intervals: Intervals = NO_INTERVALS, reverse: bool = False
) -> None:
    """`operands` are by `ssd`'s names and axes. Without `out`, it makes only states."""
    out, is_plain = operands.get("out"), "out" in operands and "saved" not in operands
    axis = _input_axis(problem, operands) if is_plain else CHANNEL_AXIS
    operands = operands | {
        name: readable(builder, name, operands[name], problem.dtype, axis) for name in TILED_INPUTS if name in operands
    }
    whole_vectors = problem.seqlen * problem.dtype.itemsize % ALIGNMENT == 0  # TMA stores 16 bytes at a time
    is_chunked = axis == TOKEN_AXIS and "A" not in operands
    output_axis = TOKEN_AXIS if is_chunked and whole_vectors and out and tma_can_read(out, axis) else CHANNEL_AXIS
    y = out
    if out and not tma_can_read(out, output_axis):
        y = scratch_along(builder, out.shape, out.dtype, output_axis)

    final = operands.get("final_state")
    may_replay = "initial_state" not in operands or final is None or final.address.buffer in builder.results
    final_only = out is None and "saved" not in operands
    choice = schedule.choose_schedule(problem, builder.gpu.multiprocessors, may_replay, final_only)
    kernel = ChunkScan(
        element=ELEMENTS[problem.dtype],
        dstate=round_up(problem.dstate, TILE),
        head_tiles=choice.head_tiles,
        time_fastest=axis == TOKEN_AXIS,
        time_fastest_output=output_axis == TOKEN_AXIS,
        gated="z" in operands,
        reverse=reverse,
        saves_states=not is_plain,
        makes_output=out is not None,
    )
    x, B, C, z = (tensor_map(operands.get(name), axis, problem.packed) for name in TILED_INPUTS)
    arguments = ChunkScanArguments(
        maps=Maps(x, B, C, z, tensor_map(y, output_axis, problem.packed), tensor_map(operands.get("saved"))),
        schedule=choice.schedule,
        sequences=sequences_of(operands, problem.nseqs, problem.seqlen),
        heads=heads_of(problem),
        dt_params=dt_params_of(operands, problem.options),
        D=tensor_of(operands.get("D")),
        y=tensor_of(y),
        initial=tensor_of(operands.get("initial_state")),
        final=tensor_of(operands.get("final_state")),
        carry=_carry(builder, kernel, choice, "initial_state" in operands),
        intervals=intervals,
    )
    blocks = choice.schedule.blocks
    if choice.schedule.handover in FROM_SUMMARIES:
        summary = arguments._replace(schedule=choice.schedule._replace(handover=SUMMARISE))
        builder.launch("what each work range adds to the state", kernel, blocks, summary)
        parts = TILE * kernel.dstate // Combine.block_values
        combine = CombineArguments(arguments.carry, blocks, kernel.head_tiles, parts)
        builder.launch("the state at each cut", Combine(), blocks * kernel.head_tiles * parts, combine)
    builder.launch(str(choice), kernel, blocks, arguments)
    if y and out and y is not out:
        copy(builder, f"copy of y to strides {out.strides}", y, out)
