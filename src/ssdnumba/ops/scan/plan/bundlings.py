"""The ways in which a chunk scan's blocks may take the head tiles, and their times in microseconds on an H100."""

from collections.abc import Collection

from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, ceil_div
from ssdnumba.dtypes import FLOAT32
from ssdnumba.ops.scan.kernels.hopper.config import MAX_PAIRED_DSTATE, MIXED_HEADS, SAVE_INTERVAL, WARP_CHANNELS
from ssdnumba.ops.scan.kernels.portable.config import PortableChunkScan
from ssdnumba.ops.scan.plan.records import head_tile_count, heads_of, rotates
from ssdnumba.ops.scan.plan.schedule import Bundling
from ssdnumba.ops.scan.spec import Problem
from ssdnumba.runtime.driver import Gpu

# For a block to take one chunk at dstate 128, with and without its output, by its head tiles.
HOPPER_TIMES = {1: (0.95, 0.48), 2: (1.7, 0.68)}
ROTATING_TIMES = 1.8, 1.1  # the same with Mamba-3's prologue
SAVE_TIME = 0.15  # more, if it saves states
UNGATING_FACTOR = 1.7  # if it also turns z and dy into dz and g
MIXING_FACTOR = 1.3
MIXED_DECAYS_TIME = 1.35  # at least, since both decay warps then work on every chunk
MEMORY_SHARE = 0.78  # of the peak rate, that a chunk scan reaches while it saves states
FEW_STAGES_FACTOR = 1.05  # for a pair whose outputs and saved states wait for the same few stages

# For a block to take 64 columns of the state through one chunk, with and without its output, by its elements' size.
PORTABLE_TIMES = {2: (4.5, 2.5), 4: (8.0, 3.5)}
SCRATCH_LIMIT = 32 << 20


def hopper_bundlings(problem: Problem, gpu: Gpu, operands: Collection[str], may_mix: bool) -> list[Bundling]:
    channels = problem.nheads // problem.ngroups * problem.headdim
    may_pair = problem.dstate <= MAX_PAIRED_DSTATE and not rotates(operands)
    found, apart, mixed = [], heads_of(problem).head_tiles_per_group, ceil_div(channels, TILE)
    for mixes in (False, True) if may_mix and mixed < apart and problem.headdim % WARP_CHANNELS == 0 else (False,):
        in_a_group = mixed if mixes else apart
        pairs = may_pair and in_a_group % 2 == 0 and (not mixes or MIXED_HEADS * problem.headdim >= 2 * TILE)
        for head_tiles in (2, 1) if pairs else (1,):
            bundles = problem.ngroups * in_a_group // head_tiles
            times = _chunk_times(problem, operands, head_tiles, mixes)
            memory_time = _memory_time(problem, gpu, operands, head_tiles) if "saved" in operands else 0.0
            found.append(Bundling(head_tiles, bundles, gpu.multiprocessors, *times, mixes, True, memory_time))
    return found


def _chunk_times(problem: Problem, operands: Collection[str], head_tiles: int, mixes: bool) -> tuple[float, float]:
    """Of a chunk that makes all that the call wants, and of one that only advances the state."""
    full, state_only = ROTATING_TIMES if rotates(operands) else HOPPER_TIMES[head_tiles]
    width = max(1, problem.dstate / MAX_PAIRED_DSTATE)
    chunk = (full if "out" in operands else state_only) + (SAVE_TIME if "saved" in operands else 0)
    if "dz" in operands:
        chunk *= UNGATING_FACTOR
    factor, least = (width * MIXING_FACTOR, MIXED_DECAYS_TIME) if mixes else (width, 0)
    return max(least, chunk * factor), max(least, state_only * factor)


def _memory_time(problem: Problem, gpu: Gpu, operands: Collection[str], head_tiles: int) -> float:
    """Of one chunk of all heads, with its share of the saved states. Without those, the blocks set the time."""
    passes = sum(name in operands for name in ("x", "z", "dy", "dz", "out")) + problem.dstate / SAVE_INTERVAL
    size = passes * CHUNK * problem.nheads * problem.headdim * problem.dtype.itemsize
    has_few_stages = head_tiles == 2 and problem.dstate > TILE and "out" in operands
    return size / (MEMORY_SHARE * gpu.memory_rate) * (FEW_STAGES_FACTOR if has_few_stages else 1)


def portable_bundling(problem: Problem, gpu: Gpu, operands: Collection[str], kernel: PortableChunkScan) -> Bundling:
    parts, (full, state_only) = ceil_div(problem.dstate, TILE), PORTABLE_TIMES[kernel.element.size]
    with_scratch = max(1, SCRATCH_LIMIT // (parts * TILE * TILE * FLOAT32.itemsize))
    resident = min(gpu.multiprocessors * kernel.blocks_per_sm, with_scratch)
    chunk = full if "out" in operands else state_only
    return Bundling(1, head_tile_count(problem), resident, parts * chunk, parts * state_only)
