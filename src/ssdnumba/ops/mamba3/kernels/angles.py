"""The gradient of the angles, and their share in that of dt. A warp takes 16 tokens, and a lane one angle.

The angle that a token adds turns every later k and q, so its gradient is the sum of their torques. Most of that sum
cancels, but the torques' rounding does not, and over a whole sequence it would swamp the rest. So the sum is tied to
its known values at both ends of each interval.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import F32, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import opaque, reciprocal
from ssdnumba.dsl.ptx.memory import (
    FloatPair,
    global_float_if,
    set_global_float,
    set_shared_float,
    shared_float,
    shared_memory,
)
from ssdnumba.dsl.ptx.registers import Floats, floats, words
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.elements import load_at, load_bits, store_element, to_float
from ssdnumba.dsl.tiles.fragments import clear
from ssdnumba.dsl.tiles.phases import TILE_ANGLES
from ssdnumba.dsl.tiles.rotations import TURN, add_torques
from ssdnumba.dsl.tiles.sequences import Span, boundary_in_row, chunk_in_row, span_at
from ssdnumba.dsl.tiles.sizes import CHUNK, WARP, ceil_div
from ssdnumba.dsl.tiles.tensor import Tensor
from ssdnumba.dsl.tiles.warp_sums import sum_of_own_row
from ssdnumba.ops.mamba3.kernels.config import GradAngles, GradAnglesArguments
from ssdnumba.ops.mamba3.kernels.terms import rate_of

TOKENS = GradAngles.tokens


def grad_angles(kernel: GradAngles, args: GradAnglesArguments) -> None:
    join_earlier_kernels(kernel)
    scan = args.scan
    splits = ceil_div(args.scan.dims.nheads, args.heads)
    dangles = floats(TOKENS)
    rest, split = cuda.blockIdx.x // splits, cuda.blockIdx.x % splits
    span = span_at(scan.sequences, rest // scan.phases.tiles, args.torques.length)
    tile = rest % scan.phases.tiles
    end = min((split + 1) * args.heads, scan.dims.nheads)
    clear(dangles)
    for head in range(split * args.heads, end if span.tokens else 0):
        _add_head(dangles, kernel, args, span, head, tile)
        if not kernel.shares_angles:
            _store(dangles, args, args.dangles.typed(kernel.angles), span, span.extent.batch, head, tile)
            clear(dangles)
    if kernel.shares_angles:
        _store(dangles, args, args.dangles.typed(F32), span, split * args.batch + span.extent.batch, 0, tile)


@device
def _first_token() -> int:
    return opaque(cuda.threadIdx.x) // WARP * TOKENS.count  # hoisted addresses would spill


@device
def _load_torques(torques: Floats, args: GradAnglesArguments, span: Span, head: int, tile: int) -> None:
    given, terms, first = args.torques.of_tokens, args.torques.terms, _first_token()
    chunk = chunk_in_row(args.scan.sequences, span.sequence, span.token) + first // CHUNK
    clear(torques)
    for term in range(head * terms, (head + 1) * terms):
        add_torques(torques, given, given.at(span.extent.batch, term, chunk, tile), first % CHUNK, span.live() - first)


@device
def _add_head(dangles: Floats, kernel: GradAngles, args: GradAnglesArguments, span: Span, head: int, tile: int) -> None:
    scan = args.scan
    angles = args.scan.inputs.angles.typed(kernel.angles)
    known = args.torques.at_boundaries
    batch = span.extent.batch
    raw = words(TOKENS)
    torques, ddt = floats(TOKENS), floats(TOKENS)
    angle = tile * TILE_ANGLES + cuda.laneid
    first, left = span.token + _first_token(), span.live() - _first_token()
    address = angles.at(batch, first, head, angle)
    tokens = opaque(left if angle < scan.dims.nangles else 0)
    for token in unrolled(TOKENS.count):
        raw[token] = load_bits(address, angles.dtype, token < tokens)
        address += angles.strides[1]
    dt = load_at(scan.inputs.dt, batch, first + cuda.laneid, head, cuda.laneid < min(TOKENS.count, left))
    boundary = known.at(
        batch, boundary_in_row(scan.sequences, span.sequence, span.token, args.torques.length), head, angle
    )
    entering, leaving = global_float_if(tokens > 0, boundary), global_float_if(tokens > 0, boundary + known.strides[1])
    whole = global_float_if(tokens > 0, args.torques.whole.at(span.sequence, head, angle, 0))
    _load_torques(torques, args, span, head, tile)

    total, later = _sum_over_warps(kernel, torques, head)
    drift = (leaving - entering - total) * reciprocal(float(span.live()))  # for each token
    later = cuda.fma(drift, float(left - TOKENS.count), later + whole - leaving)
    for step in unrolled(TOKENS.count):
        token = TOKENS.count - 1 - step
        later += torques[token] + drift
        dadded = cuda.selp(token < tokens, later * TURN, 0.0)
        rate = rate_of(to_float(raw[token], angles.dtype))
        slope = cuda.shfl_sync(ALL_LANES, dt, token) * cuda.fma(rate, -2.0 * rate, 0.5)
        ddt[token] = dadded * rate
        dangles[token] = cuda.fma(dadded, slope, dangles[token])
    own_ddt = sum_of_own_row(ddt, 5)
    if cuda.laneid < min(TOKENS.count, left):
        set_global_float(args.dturning_dt.at(tile, batch, first + cuda.laneid, head), own_ddt)


@device
def _sum_over_warps(kernel: GradAngles, torques: Floats, head: int) -> FloatPair:
    """That of the whole interval, and that of the later warps."""
    sums = shared_memory() + 4 * (head & 1) * kernel.threads
    total, later = 0.0, 0.0
    for token in unrolled(TOKENS.count):
        total += torques[token]
    set_shared_float(sums + 4 * cuda.threadIdx.x, total)
    cuda.syncthreads()
    total = 0.0
    for warp in unrolled(kernel.threads // WARP):
        theirs = cuda.selp(warp < cuda.blockDim.x // WARP, shared_float(sums + 4 * (warp * WARP + cuda.laneid)), 0.0)
        total = total + theirs
        later = later + cuda.selp(warp > cuda.threadIdx.x // WARP, theirs, 0.0)
    return total, later


@device
def _store(
    dangles: Floats, args: GradAnglesArguments, target: Tensor, span: Span, batch: int, head: int, tile: int
) -> None:
    angle = tile * TILE_ANGLES + cuda.laneid
    address = target.at(batch, span.token + _first_token(), head, angle)
    tokens = opaque(span.tokens - _first_token() if angle < args.scan.dims.nangles else 0)
    for token in unrolled(TOKENS.count):
        store_element(address, target.dtype, token < tokens, dangles[token])
        address += target.strides[1]
