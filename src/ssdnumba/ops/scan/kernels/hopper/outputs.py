"""How a consumer hands y, or a state to be saved, to the storer. A gate is applied on the way."""

from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.arithmetic import pack
from ssdnumba.dsl.ptx.registers import Floats, Words, words
from ssdnumba.dsl.ptx.threads import sync_named_barrier
from ssdnumba.dsl.tiles.activations import silu, through_gate
from ssdnumba.dsl.tiles.elements import unpack
from ssdnumba.dsl.tiles.fragments import (
    round_into,
)
from ssdnumba.dsl.tiles.sizes import TILE_PAIRS, WARPGROUP
from ssdnumba.dsl.tiles.swizzled import load_fragment, store_fragment
from ssdnumba.ops.scan.kernels.hopper.buffers import (
    Consumer,
    gate_at,
    output_at,
)
from ssdnumba.ops.scan.kernels.hopper.config import ChunkScan


@device
def acquire_output(kernel: ChunkScan, consumer: Consumer, which: int) -> int:
    """A stage for one of the chunk's outputs. With a gate the first holds z, and the second dy."""
    if not kernel.gated:
        return consumer.outputs.acquire()
    consumer.gates.wait()
    consumer.gates.advance()
    return consumer.outputs.pipeline.stage(consumer.outputs.position() + which)


@device
def hand_out(y: Floats, kernel: ChunkScan, consumer: Consumer, stage: int) -> None:
    if kernel.ungates:
        _ungate(y, kernel, stage, acquire_output(kernel, consumer, 1), consumer.head_tile)
        consumer.outputs.commit()
    else:
        _write_output(y, kernel, stage, consumer.head_tile)
    consumer.outputs.commit()


@device
def save_state(rounded: Words, kernel: ChunkScan, consumer: Consumer) -> None:
    """One tile at a time, through the output's buffers."""
    pairs = words(TILE_PAIRS)
    for part in unrolled(kernel.state_tiles):
        for i in range(len(pairs)):
            pairs[i] = rounded[part * len(pairs) + i]
        store_fragment(output_at(kernel, consumer.outputs.acquire(), consumer.head_tile), pairs)
        consumer.outputs.commit()


@device
def _write_output(y: Floats, kernel: ChunkScan, stage: int, head_tile: int) -> None:
    pairs = words(TILE_PAIRS)
    if kernel.gated:
        load_fragment(pairs, gate_at(kernel, stage, head_tile).transposed())
        for i in range(len(pairs)):
            low, high = unpack(kernel.element, pairs[i])
            y[2 * i] *= silu(low)
            y[2 * i + 1] *= silu(high)
        if kernel.time_fastest != kernel.time_fastest_output:
            sync_named_barrier(1 + head_tile, WARPGROUP)  # this warp's y lands on the other warps' z
    round_into(pairs, kernel.element, y)
    store_fragment(output_at(kernel, stage, head_tile).transposed(), pairs)


@device
def _ungate(y: Floats, kernel: ChunkScan, z_stage: int, dy_stage: int, head_tile: int) -> None:
    """Turns z into dz, and dy into g, the gradient of y before the gate."""
    z, dy = words(TILE_PAIRS), words(TILE_PAIRS)
    z_tile, dy_tile = (
        output_at(kernel, z_stage, head_tile).transposed(),
        output_at(kernel, dy_stage, head_tile).transposed(),
    )
    load_fragment(z, z_tile)
    load_fragment(dy, dy_tile)
    for i in unrolled(len(z)):
        gates, given = unpack(kernel.element, z[i]), unpack(kernel.element, dy[i])
        low, high = through_gate(given[0], gates[0], y[2 * i]), through_gate(given[1], gates[1], y[2 * i + 1])
        dy[i], z[i] = pack(kernel.element, low[0], high[0]), pack(kernel.element, low[1], high[1])
    store_fragment(z_tile, z)
    store_fragment(dy_tile, dy)
