"""Plans a chunk scan on the Hopper backend."""

import functools
from typing import Any

from ssdnumba.dsl.language import ELEMENTS
from ssdnumba.dsl.tiles.sizes import TILE, ceil_div, round_up
from ssdnumba.dtypes import FLOAT16, DType
from ssdnumba.layout import ALIGNMENT
from ssdnumba.ops.scan.kernels.arguments import NO_INTERVALS, RESUME, Heads, Intervals
from ssdnumba.ops.scan.kernels.hopper.config import (
    MAX_DSTATE,
    ChunkScan,
    ChunkScanArguments,
    ConvolvingChunkScan,
    ConvolvingChunkScanArguments,
    Maps,
    RotatingChunkScan,
    RotatingChunkScanArguments,
)
from ssdnumba.ops.scan.plan.bundlings import hopper_bundlings
from ssdnumba.ops.scan.plan.choices import Bundling, Choice
from ssdnumba.ops.scan.plan.launches import choose, launch_chunk_scan, snapshots_of, states_of, takes_snapshots
from ssdnumba.ops.scan.plan.records import (
    by_channel,
    convolution_of,
    convolves,
    dt_params_of,
    has_prologue,
    heads_of,
    phases_of,
    rotates,
    rotation_of,
)
from ssdnumba.ops.scan.spec import Problem
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.copies import copy, repacked, scratch_along
from ssdnumba.plan.operand import Operand, Operands, tensor_of
from ssdnumba.plan.sequences import sequences_of
from ssdnumba.plan.tensor_maps import CHANNEL_AXIS, TOKEN_AXIS, tensor_map, tma_can_read

TILED_INPUTS = ("x", "B", "C", "z", "dy")
_chunk_scan, _rotating_chunk_scan, _convolving_chunk_scan = map(
    functools.cache, (ChunkScan, RotatingChunkScan, ConvolvingChunkScan)
)
_HEAD_AXES = {
    "x": 2,
    "z": 2,
    "out": 2,
    "dy": 2,
    "dz": 2,
    "initial_state": 1,
    "final_state": 1,
    "saved": 1,
    "snapshots": 1,
}


def _by_group(problem: Problem, operands: Operands) -> Operands | None:
    """With each group's heads as one, if all strides allow it."""
    has_channel_skip = "D" in operands and any(operands["D"].byte_strides[1:])
    regrouped = dict(operands)
    for name, axis in (_HEAD_AXES | ({"D": 0} if has_channel_skip else {})).items():
        if name in operands:
            if (merged := operands[name].merged(axis)) is None:
                return None
            regrouped[name] = merged.unflattened(problem.ngroups, merged.shape[axis] // problem.ngroups, axis)
    return regrouped


def _suits_tma(operand: Operand, dtype: DType, axis: int) -> bool:
    return operand.dtype == dtype and tma_can_read(operand, axis)


def _needing_copies(operands: Operands, names: tuple[str, ...], dtype: DType, axis: int) -> list[str]:
    return [name for name in names if name in operands and not _suits_tma(operands[name], dtype, axis)]


def _input_axis(problem: Problem, operands: Operands) -> tuple[int, list[str]]:
    """The dense axis that leaves the least to repack, and what that is."""
    ways = [(CHANNEL_AXIS, _needing_copies(operands, TILED_INPUTS, problem.dtype, CHANNEL_AXIS))]
    is_plain = "out" in operands and "saved" not in operands and not takes_snapshots(operands) and not problem.packed
    if not (is_plain and ways[0][1]) or has_prologue(operands):
        return ways[0]
    ways.append((TOKEN_AXIS, _needing_copies(operands, TILED_INPUTS, problem.dtype, TOKEN_AXIS)))
    return min(ways, key=lambda way: sum(operands[name].size for name in way[1]))


def _output_axis(problem: Problem, operands: Operands, input_axis: int) -> int:
    whole_vectors = problem.seqlen * problem.dtype.itemsize % ALIGNMENT == 0  # TMA stores 16 bytes at a time
    is_chunked = input_axis == TOKEN_AXIS and "A" not in operands
    return TOKEN_AXIS if is_chunked and whole_vectors and tma_can_read(operands["out"], TOKEN_AXIS) else CHANNEL_AXIS


def readable(builder: Builder, name: str, operand: Operand, dtype: DType, axis: int) -> Operand:
    """The operand itself if TMA can read it, and else a copy."""
    if _suits_tma(operand, dtype, axis):
        return operand
    return repacked(builder, name, operand, dtype, axis)


def plan_chunk_scan(
    builder: Builder, problem: Problem, operands: Operands, intervals: Intervals = NO_INTERVALS, reverse: bool = False
) -> None:
    """`operands` are by `ssd`'s names and axes. Without `out`, it makes only states. With `dy`, `out` gets g."""
    (axis, unreadable), dtype, usable = _input_axis(problem, operands), problem.dtype, dict(operands)
    output_axis = _output_axis(problem, operands, axis)
    for name in unreadable:
        usable[name] = repacked(builder, name, operands[name], dtype, axis)
    staged = _needing_copies(operands, ("out", "dz"), dtype, output_axis)
    for name in staged:
        usable[name] = scratch_along(builder, operands[name].shape, dtype, output_axis)
    _launch(builder, problem, usable, intervals, reverse, axis, output_axis)
    for name in staged:
        label = "y" if name == "out" else name
        copy(builder, f"copy of {label} to strides {operands[name].strides}", usable[name], operands[name])


def _with_the_plain_bits(
    builder: Builder, problem: Problem, operands: Operands, choice: Choice, may_mix: bool
) -> Choice:
    """Summaries change bits, so a scan that saves states beside y takes them just where a plain one does."""
    names = operands.keys() - {"saved", "convolved_x"}
    plain = choose(builder, problem, operands, hopper_bundlings(problem, builder.gpu, names, may_mix))
    return plain if RESUME in (choice.handover, plain.handover) else choice


def variants_for(
    problem: Problem,
    operands: Operands,
    bundlings: list[Bundling],
    reverse: bool = False,
    axis: int = CHANNEL_AXIS,
    output_axis: int = CHANNEL_AXIS,
) -> list[ChunkScan]:
    kind: Any = _convolving_chunk_scan if convolves(operands) else _chunk_scan
    if rotates(operands):
        kind = functools.partial(_rotating_chunk_scan, turned_tiles=phases_of(operands["records"]).tiles)
    variant = functools.partial(
        kind,
        element=ELEMENTS[problem.dtype],
        dstate=round_up(problem.dstate, TILE),
        time_fastest=axis == TOKEN_AXIS,
        time_fastest_output=output_axis == TOKEN_AXIS,
        gated="z" in operands,
        takes_snapshots=takes_snapshots(operands),
        reverse=reverse,
        saves_states="saved" in operands or "out" not in operands,
        makes_output="out" in operands,
    )
    return [variant(head_tiles=each.head_tiles, mixes_heads=each.mixes_heads) for each in bundlings]


def _launch(
    builder: Builder,
    problem: Problem,
    operands: Operands,
    intervals: Intervals,
    reverse: bool,
    axis: int,
    output_axis: int,
) -> None:
    dstate, heads = round_up(problem.dstate, TILE), heads_of(problem)
    # A float16 gradient's unit belongs to one head tile of one head. The widest state leaves dz no shared memory.
    has_units, is_cramped = reverse and problem.dtype == FLOAT16, "dz" in operands and dstate == MAX_DSTATE
    may_mix = (
        problem.headdim % TILE and axis == CHANNEL_AXIS and not (has_units or is_cramped or has_prologue(operands))
    )
    grouped = _by_group(problem, operands) if may_mix else None
    bundlings = hopper_bundlings(problem, builder.gpu, operands, grouped is not None)
    choice = choose(builder, problem, operands, bundlings)
    if "saved" in operands and "out" in operands and not (reverse or "dz" in operands):
        choice = _with_the_plain_bits(builder, problem, operands, choice, grouped is not None)
    if grouped and choice.bundling.mixes_heads:
        channels = grouped["x"].shape[3]
        operands, heads = grouped, Heads(channels, problem.dstate, ceil_div(channels, TILE), ceil_div(channels, TILE))
    kernel, *others = variants_for(problem, operands, [choice.bundling, *bundlings], reverse, axis, output_axis)
    builder.alternatives += others
    x, B, C, z, dy, dz = (tensor_map(operands.get(name), axis, problem.packed) for name in (*TILED_INPUTS, "dz"))
    y, saved = (
        tensor_map(operands.get("out"), output_axis, problem.packed),
        tensor_map(by_channel(operands.get("saved"))),
    )
    arguments = ChunkScanArguments(
        maps=Maps(x, B, C, z, y, dy, dz, saved),
        schedule=choice.schedule,
        sequences=sequences_of(operands, problem.nseqs, problem.seqlen),
        heads=heads,
        headdim=problem.headdim,
        heads_per_group=problem.nheads // problem.ngroups,
        dt_params=dt_params_of(operands, problem.options),
        D=tensor_of(operands.get("D")),
        y=tensor_of(operands.get("out")),
        dz=tensor_of(operands.get("dz")),
        states=states_of(builder, problem, operands, choice),
        intervals=intervals,
        snapshots=snapshots_of(operands, problem.row_tokens),
    )
    launch = functools.partial(launch_chunk_scan, builder, problem, operands, choice, kernel, arguments)
    if rotates(operands):
        rotation = rotation_of(operands)
        launch(f"k and q on the chip, {choice}", lambda scan: RotatingChunkScanArguments(scan, rotation))
    elif convolves(operands):
        convolution = convolution_of(operands, problem, arguments.sequences.initial_rows)
        launch(f"x convolved on the chip, {choice}", lambda scan: ConvolvingChunkScanArguments(scan, convolution))
    else:
        launch(str(choice))
