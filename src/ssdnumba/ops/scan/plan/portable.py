"""Plans a chunk scan on the portable backend. It reads any strides and dtypes, so nothing is repacked."""

from ssdnumba.dsl.language import ELEMENTS
from ssdnumba.dsl.tiles.sizes import TILE, round_up
from ssdnumba.dtypes import FLOAT32, DType
from ssdnumba.ops.scan.kernels.arguments import NO_INTERVALS, Intervals
from ssdnumba.ops.scan.kernels.portable.config import PortableChunkScan, PortableChunkScanArguments
from ssdnumba.ops.scan.plan.records import dt_params_of, head_tile_count, heads_of
from ssdnumba.ops.scan.spec import Problem
from ssdnumba.plan.builder import Builder, check_countable
from ssdnumba.plan.operand import Operands, tensor_of
from ssdnumba.plan.sequences import sequences_of

SCRATCH_LIMIT = 32 << 20


def tile_dtype(operands: Operands) -> DType:
    """With mixed dtypes, rounding the tiles to x's would lose more than the accuracy contract allows."""
    dtype = operands["x"].dtype
    return FLOAT32 if any(operands[name].dtype != dtype for name in ("B", "C", "z") if name in operands) else dtype


def plan_chunk_scan(
    builder: Builder,
    problem: Problem,
    operands: Operands,
    intervals: Intervals = NO_INTERVALS,
    reverse: bool = False,
    tiles: DType | None = None,
) -> None:
    """`operands` are by `ssd`'s names and axes. `tiles` is their dtype in shared memory."""
    element = ELEMENTS[tile_dtype(operands) if tiles is None else tiles]
    kernel, head_tiles = PortableChunkScan(element, reverse), head_tile_count(problem)
    chains = (problem.nseqs + problem.packed) * head_tiles  # packed sequences end with one of padding
    check_countable(chains, "head tiles of 64 channels")
    state_values = TILE * round_up(problem.dstate, TILE)
    resident = builder.gpu.multiprocessors * kernel.blocks_per_sm
    blocks = min(chains, resident, max(1, SCRATCH_LIMIT // (state_values * FLOAT32.itemsize)))
    x, B, C, z, y, saved, D, initial, final = (
        tensor_of(operands.get(name))
        for name in ("x", "B", "C", "z", "out", "saved", "D", "initial_state", "final_state")
    )
    arguments = PortableChunkScanArguments(
        x, B, C, z, y, saved, D, initial, final,
        dt_params_of(operands, problem.options), sequences_of(operands, problem.nseqs, problem.seqlen),
        heads_of(problem), intervals, head_tiles, chains, builder.scratch((blocks, state_values), FLOAT32).address,
    )  # fmt: skip
    builder.launch(f"{kernel.element.ptx} tiles, one head tile to a block", kernel, blocks, arguments)
