"""Plans a sweep on the portable backend. It reads any strides and dtypes, so nothing is repacked."""

from ssdnumba.dtypes import FLOAT32, DType
from ssdnumba.kernels.arguments import NO_SPANS, Spans
from ssdnumba.kernels.portable.config import PortableSweep, PortableSweepArguments
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.operand import Operands, tensor_of
from ssdnumba.plan.plan import check_countable
from ssdnumba.plan.records import heads_of, sequences_of, steps_of, strip_count
from ssdnumba.problem import Problem
from ssdnumba.runtime.language import ELEMENTS
from ssdnumba.tiles.sizes import TILE, round_up

SCRATCH_LIMIT = 32 << 20


def has_mixed_dtypes(problem: Problem, operands: Operands) -> bool:
    """Whether rounding the tiles to x's dtype would lose more than the accuracy contract allows."""
    return any(operands[name].dtype != problem.dtype for name in ("B", "C", "z") if name in operands)


def tile_dtype(problem: Problem, operands: Operands) -> DType:
    return FLOAT32 if has_mixed_dtypes(problem, operands) else problem.dtype


def plan_sweep(
    builder: Builder,
    problem: Problem,
    operands: Operands,
    spans: Spans = NO_SPANS,
    reverse: bool = False,
    tiles: DType | None = None,
) -> None:
    """`operands` are by `ssd`'s names and axes. `tiles` is their dtype in shared memory."""
    element = ELEMENTS[tile_dtype(problem, operands) if tiles is None else tiles]
    kernel, strips = PortableSweep(element, reverse), strip_count(problem)
    chains = (problem.nseqs + problem.packed) * strips  # packed sequences end with one of padding
    check_countable(chains, "strips of 64 channels")
    state_values = TILE * round_up(problem.dstate, TILE)
    resident = builder.gpu.multiprocessors * kernel.blocks_per_sm
    blocks = min(chains, resident, max(1, SCRATCH_LIMIT // (state_values * FLOAT32.itemsize)))
    x, B, C, z, y, saved, D, initial, final = (
        tensor_of(operands.get(name))
        for name in ("x", "B", "C", "z", "out", "saved", "D", "initial_state", "final_state")
    )
    arguments = PortableSweepArguments(
        x, B, C, z, y, saved, D, initial, final,
        steps_of(problem, operands), sequences_of(problem, operands), heads_of(problem), spans,
        strips, chains, builder.scratch((blocks, state_values), FLOAT32).address,
    )  # fmt: skip
    builder.launch(f"{kernel.element.ptx} tiles, one strip to a block", kernel, blocks, arguments)
