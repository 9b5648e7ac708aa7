"""Sums the phases within each chunk, and turns B and C by them for a scan that cannot. A lane takes one angle."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import F32, Count, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import bits_of, float_from_bits
from ssdnumba.dsl.ptx.memory import (
    FloatPair,
    global_float_if,
    global_float_pair_of_row_if,
    global_float_quad_if,
    set_global_float,
    set_global_float_pair_if,
    set_global_float_quad_if,
)
from ssdnumba.dsl.ptx.registers import Floats, floats, words
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.elements import load_bits, to_float
from ssdnumba.dsl.tiles.phases import RUN, TILE_ANGLES, Phases
from ssdnumba.dsl.tiles.quads import quad_of, set_quad
from ssdnumba.dsl.tiles.rotations import (
    direction_of,
    from_fixed_point,
    load_pair,
    store_pair,
    to_fixed_point,
    turned,
    wrapped,
)
from ssdnumba.dsl.tiles.sequences import Span, shift_of, span_at
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, WARP, ceil_div
from ssdnumba.dsl.tiles.tensor import tokens_of
from ssdnumba.ops.mamba3.kernels.config import AddPhases, AddPhasesArguments, Rotate, RotateArguments, Scan
from ssdnumba.ops.mamba3.kernels.terms import load_at, load_bias, load_weights, plus, rate_of, weights_of

BATCH = Count(16)  # tokens whose angles a lane asks for at once


def add_phases(kernel: AddPhases, args: AddPhasesArguments) -> None:
    """It leaves each chunk's total in place of its start."""
    join_earlier_kernels(kernel)
    scan, blocks = args.scan, ceil_div(args.scan.dims.nheads, kernel.heads)
    span = span_at(scan.sequences, cuda.blockIdx.x // blocks, CHUNK)
    head = cuda.blockIdx.x % blocks * kernel.heads + cuda.threadIdx.x // WARP
    if head < scan.dims.nheads and span.live():
        dt = _weigh(args, span, head, cuda.laneid), _weigh(args, span, head, WARP + cuda.laneid)
        for tile in range(scan.phases.tiles):
            _add_up(scan, span, head, tile * TILE_ANGLES + cuda.laneid, dt)


@device
def phases_of(scan: Scan, span: Span, head: int) -> Phases:
    return scan.phases.of_head(span.extent.batch, head, shift_of(scan.sequences, span.sequence))


@device
def _weigh(args: AddPhasesArguments, span: Span, head: int, place: int) -> float:
    """Returns the token's dt."""
    inputs, batch, token, is_live = args.scan.inputs, span.extent.batch, span.token + place, place < span.tokens
    dt, trap = load_at(inputs.dt, batch, token, head, is_live), load_at(inputs.trap, batch, token, head, is_live)
    _, from_next = load_weights(inputs, batch, token + 1, head, token + 1 < span.extent.stop)
    own, _ = weights_of(dt, trap)
    if is_live:
        set_global_float(args.own_dt.at(batch, token, head, 0), own)
        set_global_float(args.weights.at(batch, token, head, 0), own + from_next)
    return dt


@device
def _add_up(scan: Scan, span: Span, head: int, angle: int, dt: FloatPair) -> None:
    angles, phases, tokens = scan.inputs.angles, phases_of(scan, span, head), span.tokens
    address, wanted = angles.at(span.extent.batch, span.token, head, angle), tokens if angle < scan.dims.nangles else 0
    raw, added, phase = words(BATCH), floats(RUN), 0.0
    for first in range(0, tokens, len(raw)):
        for i in unrolled(len(raw)):
            raw[i] = load_bits(address, angles.dtype, first + i < wanted)
            address += angles.strides[1]
        ours = cuda.selp(first < WARP, dt[0], dt[1])
        for run in unrolled(len(raw) // len(added)):
            for i in unrolled(len(added)):
                at = run * len(added) + i
                step = cuda.shfl_sync(ALL_LANES, ours, first + at)
                phase = added[i] = wrapped(cuda.fma(step, rate_of(to_float(raw[at], angles.dtype)), phase))
            place = first + run * len(added)
            _store_run(phases, span.token + place, angle, place < tokens, added)
    set_global_float(phases.start_at(span.token, angle), phase)


@device
def _store_run(phases: Phases, token: int, angle: int, wanted: bool, added: Floats) -> None:
    address, is_wide = phases.added_at(token, angle), phases.added.dtype == F32.code
    first, second = to_fixed_point(added[0], added[1]), to_fixed_point(added[2], added[3])
    set_global_float_quad_if(wanted & is_wide, address, quad_of(added, 0))
    set_global_float_pair_if(wanted & (not is_wide), address, (float_from_bits(first), float_from_bits(second)))


@device
def fetch_run(raw: Floats, run: int, phases: Phases, token: int, angle: int, wanted: bool, is_wide: bool) -> None:
    """The phases that one run has added, as they are stored."""
    if is_wide:
        set_quad(raw, run, global_float_quad_if(wanted, phases.added_at(token, angle)))
    else:
        raw[4 * run], raw[4 * run + 1] = global_float_pair_of_row_if(wanted, phases.added_at(token, angle))


@device
def added_phase(raw: Floats, token: int, is_wide: bool) -> float:
    """Of a token among those fetched."""
    return cuda.selp(is_wide, raw[token], from_fixed_point(bits_of(raw[token & -4 | token >> 1 & 1]), token & 1))


def rotate(kernel: Rotate, args: RotateArguments) -> None:
    join_earlier_kernels(kernel)
    scan, inputs, dims, tiles = args.scan, args.scan.inputs, args.scan.dims, ceil_div(args.scan.dims.dstate, TILE)
    rest, tile = cuda.blockIdx.x // tiles, cuda.blockIdx.x % tiles
    span, head = span_at(scan.sequences, rest // dims.nheads, CHUNK), rest % dims.nheads
    batch, tokens, pair = span.extent.batch, span.live(), tile * TILE_ANGLES + cuda.laneid
    phases, raw, is_wide = phases_of(scan, span, head), floats(RUN), scan.phases.added.dtype == F32.code
    turns = (tile < phases.tiles) & (tokens > 0)
    start = global_float_if(turns, phases.start_at(span.token, pair))
    for source, bias, target in ((inputs.B, inputs.B_bias, args.k), (inputs.C, inputs.C_bias, args.q)):
        values = tokens_of(source, batch, span.token, tokens, head // dims.heads_per_group, dims.dstate)
        results, offset = (
            tokens_of(target, batch, span.token, tokens, head, dims.dstate),
            load_bias(bias, head, pair, dims.dstate),
        )
        for first in range(cuda.threadIdx.x // WARP * len(raw), tokens, kernel.threads // WARP * len(raw)):
            fetch_run(raw, 0, phases, span.token + first, pair, turns, is_wide)
            pairs = (
                load_pair(values, first, pair), load_pair(values, first + 1, pair),
                load_pair(values, first + 2, pair), load_pair(values, first + 3, pair),
            )  # fmt: skip
            for i in unrolled(len(raw)):
                direction = direction_of(start + added_phase(raw, i, is_wide))
                store_pair(results, first + i, pair, turned(plus(pairs[i], offset), direction))
