"""The first warpgroup of the kernel for the gradients of B and C: a loader, and three warps for the decays."""

from ssdnumba.kernels.arguments import B_SIDE, C_SIDE, KeyWork
from ssdnumba.kernels.hopper.config import KEY_STAGES, KeyGradients, SideMaps
from ssdnumba.kernels.hopper.key_buffers import key_ring, key_stage, other_keys, own_keys
from ssdnumba.kernels.sequences import strip_at
from ssdnumba.kernels.spans import Task, leaving_unit
from ssdnumba.ptx.arithmetic import exp2
from ssdnumba.ptx.barriers import arrive_expecting
from ssdnumba.ptx.registers import floats, words
from ssdnumba.ptx.threads import elected, from_lane_xor, lane_index
from ssdnumba.ptx.tma import Coordinates, load_box
from ssdnumba.runtime.language import TensorMap, device
from ssdnumba.tiles.boxes import corner, rows_from, rows_of
from ssdnumba.tiles.decay import LANE_TOKENS, RAW_WORDS, decode_steps, fetch_steps, head_steps, store_vector, sum_logs
from ssdnumba.tiles.sizes import BLOCK_BYTES, TILE
from ssdnumba.tiles.swizzled import Tile


@device
def _corner(kernel: KeyGradients, work: KeyWork, task: Task, tile: int, head: int, channel: int) -> Coordinates:
    span = task.span
    token, count = span.token + tile * TILE, max(0, min(TILE, span.live - tile * TILE))
    return corner(kernel.order, rows_of(work.sequences.packed(), span.batch, token, count), head, channel)


@device
def _load_keys(kernel: KeyGradients, work: KeyWork, task: Task, target: Tile, keys: TensorMap, barrier: int) -> None:
    for tile in range(2):
        for block in range(kernel.blocks):
            at = _corner(kernel, work, task, tile, task.group, task.part * kernel.width + block * TILE)
            load_box(target.block(tile * kernel.blocks + block).address, keys, at, barrier)


@device
def load_span(kernel: KeyGradients, work: KeyWork, task: Task, own: SideMaps, other: SideMaps) -> None:
    ring, keys_bytes = key_ring(kernel), 2 * kernel.blocks * BLOCK_BYTES
    state_slot = task.span.slots[0] if task.side == C_SIDE else task.span.slots[1]  # `NO_SLOT` is out of bounds: zeros
    for turn in range(task.strips + 2):
        strip = strip_at(work.heads, task.first_strip + max(0, turn - 1))
        slot, full = ring.wait_until_empty(turn), ring.full_barrier(turn)
        if not elected():
            continue
        if turn == 0 or turn > task.strips:
            arrive_expecting(full, 2 * keys_bytes if turn == 0 else keys_bytes)
            _load_keys(kernel, work, task, other_keys(kernel, slot, 0), other.keys, full)
            if turn == 0:
                _load_keys(kernel, work, task, own_keys(kernel, 0), own.keys, full)
            continue
        stage, channels = key_stage(kernel, slot), rows_from(state_slot, strip.channel)
        arrive_expecting(full, (4 + kernel.blocks) * BLOCK_BYTES)
        for tile in range(2):
            at = _corner(kernel, work, task, tile, strip.head, strip.channel)
            load_box(stage.own.block(tile).address, own.values, at, full)
            load_box(stage.other.block(tile).address, other.values, at, full)
        for block in range(kernel.blocks):
            at = corner(kernel.order, channels, strip.head, task.part * kernel.width + block * TILE)
            load_box(stage.state.block(block).address, own.states, at, full)


@device
def sum_span_decays(kernel: KeyGradients, work: KeyWork, task: Task, rank: int) -> None:
    """Each warp serves one stage, with half a warp for each tile."""
    raw, dt, sums, vector = words(RAW_WORDS), floats(LANE_TOKENS), floats(LANE_TOKENS), floats(LANE_TOKENS)
    to_end = floats(LANE_TOKENS)
    ring, span, tile, backwards = key_ring(kernel), task.span, lane_index() >> 4, task.side == B_SIDE
    count, is_far = span.live - tile * TILE, tile != task.side  # far from the state, with the other tile between
    for turn in range(rank, task.strips + 2, KEY_STAGES):
        if turn == 0 or turn > task.strips:
            ring.wait_until_empty(turn)
            ring.publish(turn)
            continue
        head = strip_at(work.heads, task.first_strip + turn - 1).head
        fetch_steps(raw, work.steps, span.batch, head, span.token + tile * TILE, count)
        unit = 1.0
        if kernel.is_float16 and backwards:
            unit = leaving_unit(work.spans, span, task.first_strip + turn - 1, task.part)
        decode_steps(dt, sums, raw, work.steps, head_steps(work.steps, span.batch, head), count)
        total = sum_logs(sums, to_end, kernel.is_float16)
        other_total = from_lane_xor(total, 16)
        decays = key_stage(kernel, ring.wait_until_empty(turn)).decays_of(tile)
        store_vector(decays.row_weight if backwards else decays.column_weight, dt)
        for i in range(len(vector)):
            vector[i] = 1.0
        store_vector(decays.column_weight if backwards else decays.row_weight, vector)
        for i in range(len(vector)):
            vector[i] = -sums[i] if backwards else sums[i]
        store_vector(decays.log_decay, vector)
        for i in range(len(vector)):
            vector[i] = exp2((to_end[i] if backwards else sums[i]) + (other_total if is_far else 0.0)) * unit
        store_vector(decays.state_decay, vector)
        for i in range(len(vector)):
            vector[i] = exp2(sums[i] if tile else to_end[i]) * (1.0 if tile or backwards else dt[i])
        store_vector(decays.crossing, vector)
        ring.publish(turn)
