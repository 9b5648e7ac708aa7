"""The ways in which a chunk scan's blocks may take the head tiles, and the time of a chunk in each."""

from collections.abc import Collection

from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, ceil_div
from ssdnumba.dtypes import FLOAT32
from ssdnumba.ops.scan.kernels.hopper.config import MAX_PAIRED_DSTATE, MIXED_HEADS, SAVE_INTERVAL, WARP_CHANNELS
from ssdnumba.ops.scan.kernels.portable.config import PortableChunkScan
from ssdnumba.ops.scan.plan.choices import Bundling
from ssdnumba.ops.scan.plan.records import convolves, has_prologue, head_tile_count, heads_of, rotates
from ssdnumba.ops.scan.plan.timings import H100, Timings
from ssdnumba.ops.scan.spec import Problem
from ssdnumba.runtime.driver import Gpu

SCRATCH_LIMIT = 32 << 20


def hopper_bundlings(
    problem: Problem, gpu: Gpu, operands: Collection[str], may_mix: bool, timings: Timings = H100
) -> list[Bundling]:
    channels = problem.nheads // problem.ngroups * problem.headdim
    may_pair = problem.dstate <= MAX_PAIRED_DSTATE and not has_prologue(operands)
    moving = timings.state_in * ("initial_state" in operands) + timings.state_out * ("final_state" in operands)
    moving *= max(1, problem.dstate / MAX_PAIRED_DSTATE)
    found, apart, mixed = [], heads_of(problem).head_tiles_per_group, ceil_div(channels, TILE)
    for mixes in (False, True) if may_mix and mixed < apart and problem.headdim % WARP_CHANNELS == 0 else (False,):
        in_a_group = mixed if mixes else apart
        pairs = may_pair and in_a_group % 2 == 0 and (not mixes or MIXED_HEADS * problem.headdim >= 2 * TILE)
        for head_tiles in (2, 1) if pairs else (1,):
            bundles = problem.ngroups * in_a_group // head_tiles
            times = _chunk_times(problem, operands, head_tiles, mixes, timings)
            memory_time = _memory_time(problem, gpu, operands, head_tiles, timings) if "saved" in operands else 0.0
            others = memory_time, timings.sequence + head_tiles * moving
            found.append(Bundling(head_tiles, bundles, gpu.multiprocessors, *times, mixes, True, *others))
    return found


def _chunk_times(
    problem: Problem, operands: Collection[str], head_tiles: int, mixes: bool, timings: Timings
) -> tuple[float, float]:
    """Of a chunk that makes all that the call wants, and of one that only advances the state."""
    full, state_only = (timings.single, timings.single_state) if head_tiles == 1 else (timings.pair, timings.pair_state)
    if rotates(operands):
        full, state_only = timings.rotating, timings.rotating_state
    if convolves(operands):
        full, state_only = timings.convolving, timings.convolving_state
    width = max(1, problem.dstate / MAX_PAIRED_DSTATE) ** timings.wide_power
    chunk = (full if "out" in operands else state_only) + (timings.saving if "saved" in operands else 0)
    if "dz" in operands:
        chunk *= timings.ungating_factor
    factor, least = (width * timings.mixing_factor, timings.mixed_decays) if mixes else (width, 0)
    return max(least, chunk * factor), max(least, state_only * factor)


def _memory_time(problem: Problem, gpu: Gpu, operands: Collection[str], head_tiles: int, timings: Timings) -> float:
    """Of one chunk of all heads, with its share of the saved states. Without those, the blocks set the time."""
    passes = sum(name in operands for name in ("x", "z", "dy", "dz", "out", "convolved_x"))
    size = (passes + problem.dstate / SAVE_INTERVAL) * CHUNK * problem.nheads * problem.headdim * problem.dtype.itemsize
    has_few_stages = head_tiles == 2 and problem.dstate > TILE and "out" in operands
    return size / (timings.memory_share * gpu.memory_rate) * (timings.few_stages_factor if has_few_stages else 1)


def portable_bundling(
    problem: Problem, gpu: Gpu, operands: Collection[str], kernel: PortableChunkScan, timings: Timings = H100
) -> Bundling:
    parts = ceil_div(problem.dstate, TILE)
    full, state_only = timings.portable, timings.portable_state
    if kernel.element.size == FLOAT32.itemsize:
        full, state_only = timings.portable_wide, timings.portable_wide_state
    with_scratch = max(1, SCRATCH_LIMIT // (parts * TILE * TILE * FLOAT32.itemsize))
    resident = min(gpu.multiprocessors * kernel.blocks_per_sm, with_scratch)
    chunk = full if "out" in operands else state_only
    return Bundling(1, head_tile_count(problem), resident, parts * chunk, parts * state_only)
