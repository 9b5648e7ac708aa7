"""Carries the phase from chunk to chunk, and makes the state that enters the scan and the small final states."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.memory import global_float_if, set_global_float
from ssdnumba.dsl.ptx.registers import floats
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.elements import set_value_at, value_at
from ssdnumba.dsl.tiles.phases import TILE_ANGLES, starts_offset
from ssdnumba.dsl.tiles.rotations import (
    TURN,
    direction_of,
    load_pair,
    store_pair,
    turned,
    wrapped,
)
from ssdnumba.dsl.tiles.sequences import chunk_in_row
from ssdnumba.dsl.tiles.sizes import CHUNK, ceil_div
from ssdnumba.ops.mamba3.kernels.config import (
    CarryStates,
    CarryStatesArguments,
)
from ssdnumba.ops.mamba3.kernels.ends import BATCH, Head, head_of_block
from ssdnumba.ops.mamba3.kernels.terms import load_bias, on_circle, phase_size, plus


def carry_states(kernel: CarryStates, args: CarryStatesArguments) -> None:
    join_earlier_kernels(kernel)
    ours = head_of_block(args.scan)
    inputs = args.scan.inputs
    dims = args.scan.dims
    initial = args.initial
    final = args.final
    angles = args.scan.phases.tiles * TILE_ANGLES
    last_B = ours.last_token(inputs.B, ours.head // dims.heads_per_group, dims.dstate)
    for pair in range(cuda.threadIdx.x, max(angles, ceil_div(dims.dstate, 2)), kernel.threads):
        k = load_pair(ours.vector(initial.B, dims.dstate), 0, pair)
        biased = plus(load_pair(last_B, 0, pair), load_bias(inputs.B_bias, ours.head, pair, dims.dstate))
        phase = wrapped(value_at(ours.vector(initial.angle, dims.nangles), 0, pair) * (1 / TURN))
        if pair < angles:
            phase = _carry_phase(ours, pair, phase)
        set_value_at(ours.vector(final.angle, dims.nangles), 0, pair, on_circle(phase * TURN))
        k = turned(biased, direction_of(phase)) if ours.has_tokens() else k
        store_pair(ours.vector(final.B, dims.dstate), 0, pair, k)
    x = (
        ours.last_token(inputs.x, ours.head, dims.headdim)
        if ours.has_tokens()
        else ours.vector(initial.x, dims.headdim)
    )
    for channel in range(cuda.threadIdx.x, dims.headdim, kernel.threads):
        set_value_at(ours.vector(final.x, dims.headdim), 0, channel, value_at(x, 0, channel))
    if args.entering.present():
        _enter(kernel, args, ours)


@device
def _carry_phase(ours: Head, angle: int, phase: float) -> float:
    """Puts each chunk's start in place of its total. Returns the phase at the end."""
    scan, (batch, start, stop, _, _, _) = ours.scan, ours.extent
    totals = floats(BATCH)
    address = scan.phases.record_at(batch, ours.head, chunk_in_row(scan.sequences, ours.sequence, start))
    address += starts_offset(angle // TILE_ANGLES, phase_size(scan.phases)) + 4 * (angle % TILE_ANGLES)
    chunks = ceil_div(stop - start, CHUNK)
    stride = scan.phases.records.strides[2]
    for first in range(0, chunks, len(totals)):
        for i in unrolled(len(totals)):
            totals[i] = global_float_if(first + i < chunks, address + (first + i) * stride)
        for i in unrolled(len(totals)):
            if first + i < chunks:  # fixed point would lose a NaN within the chunk
                set_global_float(address + (first + i) * stride, cuda.fma(totals[i], 0.0, phase))
            phase = wrapped(phase + totals[i])
    return phase


@device
def _enter(kernel: CarryStates, args: CarryStatesArguments, ours: Head) -> None:
    """Adds what the first token gives the initial x and k."""
    dims = ours.scan.dims
    weight = ours.first_weight()
    values = floats(BATCH)
    ssm = ours.matrix(args.initial.ssm)
    x = ours.vector(args.initial.x, dims.headdim if ours.has_tokens() else 0)
    for column in range(cuda.threadIdx.x, dims.dstate, kernel.threads):
        k = weight * value_at(ours.vector(args.initial.B, dims.dstate if ours.has_tokens() else 0), 0, column)
        for first in range(0, dims.headdim, len(values)):
            for i in unrolled(len(values)):
                values[i] = cuda.fma(value_at(x, 0, first + i), k, value_at(ssm, first + i, column))
            for i in unrolled(len(values)):
                set_value_at(ours.matrix(args.entering), first + i, column, values[i])
