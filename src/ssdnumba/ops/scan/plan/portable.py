"""Plans a chunk scan on the portable backend. It reads any strides and dtypes, so nothing is repacked."""

import math
from collections.abc import Mapping

from ssdnumba.dsl.language import ELEMENTS, Element
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, round_up
from ssdnumba.dsl.tiles.tensor import ABSENT, Tensor
from ssdnumba.dtypes import FLOAT32, DType
from ssdnumba.ops.scan.kernels.arguments import NO_INTERVALS, Intervals
from ssdnumba.ops.scan.kernels.portable.config import (
    PortableChunkScan,
    PortableChunkScanArguments,
    PortableScores,
    PortableScoresArguments,
)
from ssdnumba.ops.scan.plan.bundlings import SCRATCH_LIMIT, portable_bundling
from ssdnumba.ops.scan.plan.launches import choose, launch_chunk_scan, snapshots_of, states_of
from ssdnumba.ops.scan.plan.records import by_channel, dt_params_of, heads_of, interval_count
from ssdnumba.ops.scan.spec import Problem
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.operand import Operands, dtypes_of, tensor_of
from ssdnumba.plan.sequences import sequences_of


def tile_dtype(dtypes: Mapping[str, DType]) -> DType:
    """With mixed dtypes, rounding the tiles to x's would lose more than the accuracy contract allows."""
    dtype = dtypes["x"]
    return dtype if dtypes["B"] == dtypes["C"] == dtypes.get("z", dtype) == dtype else FLOAT32


def _shared_scores(builder: Builder, problem: Problem, operands: Operands, element: Element) -> Tensor:
    """C B^T from a launch of its own, if head tiles share it and it takes little memory."""
    if problem.row_tokens:  # the host cannot count the documents' chunks
        return ABSENT
    chunks, x = interval_count(problem, CHUNK), operands["x"]
    shape, limit = (chunks, problem.ngroups, CHUNK * CHUNK), max(SCRATCH_LIMIT, x.size * x.dtype.itemsize // 8)
    if "out" not in operands or heads_of(problem).head_tiles_per_group < 2:
        return ABSENT
    builder.alternatives.append(PortableScores(element))
    if math.prod(shape) * 4 > limit:
        return ABSENT
    B, C, scores = map(tensor_of, (operands["B"], operands["C"], builder.scratch(shape, FLOAT32)))
    sequences, as_intervals = sequences_of(operands, problem.nseqs, problem.seqlen), NO_INTERVALS._replace(length=CHUNK)
    arguments = PortableScoresArguments(B, C, scores, sequences, as_intervals, problem.ngroups, problem.dstate)
    builder.launch("C B^T of each chunk", PortableScores(element), chunks * problem.ngroups, arguments)
    return scores


def plan_chunk_scan(
    builder: Builder,
    problem: Problem,
    operands: Operands,
    intervals: Intervals = NO_INTERVALS,
    reverse: bool = False,
    tiles: DType | None = None,
) -> None:
    """`operands` are by `ssd`'s names and axes. `tiles` is their dtype in shared memory."""
    if problem.nseqs == 0 and not problem.packed:
        return
    kernel = PortableChunkScan(ELEMENTS[tile_dtype(dtypes_of(operands)) if tiles is None else tiles], reverse)
    choice = choose(builder, problem, operands, [portable_bundling(problem, builder.gpu, operands, kernel)])
    x, B, C, z, y, dy, dz, D = (tensor_of(operands.get(name)) for name in ("x", "B", "C", "z", "out", "dy", "dz", "D"))
    scratch = builder.scratch((choice.blocks, TILE, round_up(problem.dstate, TILE)), FLOAT32).address
    arguments = PortableChunkScanArguments(
        x, B, C, z, y, dy, dz, tensor_of(by_channel(operands.get("saved"))), D, dt_params_of(operands, problem.options),
        choice.schedule, sequences_of(operands, problem.nseqs, problem.seqlen), heads_of(problem),
        states_of(builder, problem, operands, choice), intervals, snapshots_of(operands, problem.row_tokens),
        _shared_scores(builder, problem, operands, kernel.element), scratch, tensor_of(operands.get("own_dt")),
    )  # fmt: skip
    launch_chunk_scan(builder, problem, operands, choice, kernel, arguments, f"{kernel.element.ptx} tiles, {choice}")
