"""From each head's dk and dq to the gradients of B, C, their biases and the angles.

A warp takes eight tokens, and a lane one pair of columns. The angle that a token adds turns every later k and q, so its
gradient is the sum of their torques. Most of that sum cancels, but the rounding of dk and dq does not, and over a whole
sequence it would swamp the rest. So the sum is tied to its known values at both ends of each interval.
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import F32, Count, Pointer, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import bits_of, reciprocal
from ssdnumba.dsl.ptx.memory import (
    FloatPair,
    global_float_if,
    global_float_pair_of_row_if,
    prefetch,
    set_global_float,
    set_shared_float,
    set_shared_float_quad,
    shared_float,
    shared_float_quad,
    shared_memory,
)
from ssdnumba.dsl.ptx.registers import Floats, floats, words
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.elements import load_bits, store_element, to_float, unpack
from ssdnumba.dsl.tiles.fragments import clear
from ssdnumba.dsl.tiles.phases import RUN, TILE_ANGLES
from ssdnumba.dsl.tiles.quads import QUAD, quad_of
from ssdnumba.dsl.tiles.rotations import TURN, direction_of, load_pair, store_pair, torque, turned_back
from ssdnumba.dsl.tiles.sequences import Span, boundary_of, span_at
from ssdnumba.dsl.tiles.sizes import CHUNK, WARP
from ssdnumba.dsl.tiles.tensor import Matrix, Tensor, tokens_of
from ssdnumba.dsl.tiles.warp_sums import sum_of_own_row
from ssdnumba.ops.mamba3.kernels.config import TurnBack, TurnBackArguments
from ssdnumba.ops.mamba3.kernels.phases import added_phase, fetch_run, phases_of
from ssdnumba.ops.mamba3.kernels.terms import load_at, load_bias, plus, rate_of, vector_of

TOKENS = TurnBack.tokens
PAIRS, TWO_PAIRS = Count(2 * TOKENS.count), Count(4 * TOKENS.count)  # values for all of a lane's tokens


class Place(NamedTuple):
    """A thread's."""

    span: Span
    interval: int
    tile: int
    pair: int
    first: int  # of the interval's tokens
    live: int  # tokens from there on

    @device
    def of(self, tensor: Tensor, head: int, column: int) -> Pointer:
        return tensor.at(self.span.extent.batch, self.span.token + self.first, head, column)

    @device
    def of_lane(self, tensor: Tensor, head: int) -> float:
        """A value for each token, in the lane of its number."""
        token = cuda.laneid % TOKENS.count
        return load_at(tensor, self.span.extent.batch, self.span.token + self.first + token, head, token < self.live)

    @device
    def window(self, tensor: Tensor, batch: int, tokens: int, head: int, width: int) -> Matrix:
        return tokens_of(tensor, batch, self.span.token + self.first, tokens - self.first, head, width)


def turn_back(kernel: TurnBack, args: TurnBackArguments) -> None:
    join_earlier_kernels(kernel)
    scan, dims = args.scan, args.scan.dims
    groups = dims.nheads // dims.heads_per_group
    rest, share = cuda.blockIdx.x // (groups * args.splits), cuda.blockIdx.x % (groups * args.splits)
    tile, interval = rest // args.intervals, rest % args.intervals  # the tiles that turn take longest, so they go first
    group, split = share // args.splits, share % args.splits
    span, first = span_at(scan.sequences, interval, args.torques.length), cuda.threadIdx.x // WARP * TOKENS.count
    place, batch = (
        Place(span, interval, tile, tile * TILE_ANGLES + cuda.laneid, first, span.live() - first),
        span.extent.batch,
    )

    B = place.window(scan.inputs.B, batch, span.live(), group, dims.dstate)
    C = place.window(scan.inputs.C, batch, span.live(), group, dims.dstate)
    for token in range(TOKENS.count):
        b, c = load_pair(B, token, place.pair), load_pair(C, token, place.pair)
        set_shared_float_quad(_inputs_at(kernel, token), (b[0], b[1], c[0], c[1]))
    totals, dangles = floats(TWO_PAIRS), floats(TOKENS)
    clear(totals)
    clear(dangles)
    first_head = group * dims.heads_per_group + split * args.heads
    end_head = min(first_head + args.heads, (group + 1) * dims.heads_per_group)
    for head in range(first_head, end_head):
        if head + 1 < end_head:
            _prefetch_head(args, place, head + 1)
        if tile < scan.phases.tiles:
            _add_head(totals, dangles, kernel, args, place, head, turns=True)
        else:
            _add_head(totals, dangles, kernel, args, place, head, turns=False)

    dB = place.window(args.dB, split * args.batch + batch, span.tokens, group, dims.dstate)
    dC = place.window(args.dC, split * args.batch + batch, span.tokens, group, dims.dstate)
    for token in unrolled(TOKENS.count):
        store_pair(dB, token, place.pair, (totals[4 * token], totals[4 * token + 1]))
        store_pair(dC, token, place.pair, (totals[4 * token + 2], totals[4 * token + 3]))
    if args.shares_angles:
        _store_angles(dangles, args, place, share * args.batch + batch, 0)


@device
def _inputs_at(kernel: TurnBack, token: int) -> int:
    """This thread's own B and C, which leave their registers to the loads."""
    return shared_memory() + 2 * kernel.exchange_bytes + 16 * (token * kernel.threads + cuda.threadIdx.x)


@device
def _exchange_at(kernel: TurnBack, head: int, warp: int) -> tuple[int, int]:
    """Where this lane of that warp leaves its sums, for the biases and of the torques. Heads take turns with two."""
    first, thread = shared_memory() + (head & 1) * kernel.exchange_bytes, warp * WARP + cuda.laneid
    return first + 16 * thread, first + 16 * kernel.threads + 4 * thread


@device
def _prefetch_head(args: TurnBackArguments, place: Place, head: int) -> None:
    """The block is alone on its multiprocessor and meets at every head, so nothing else hides memory's latency."""
    token, which = cuda.laneid % TOKENS.count, cuda.laneid // TOKENS.count
    address = place.of(args.dq if which else args.dk, head, 2 * place.tile * TILE_ANGLES) + token * args.dk.strides[1]
    if which == 2:
        run, angle = place.span.token + place.first + (token & -RUN.count), place.tile * TILE_ANGLES + 8 * (token & 3)
        address = phases_of(args.scan, place.span, head).added_at(run, angle)
    if token < place.live and which < 2 + int(place.tile < args.scan.phases.tiles):
        prefetch(address)


@device
def _fetch(raw: Floats, kernel: TurnBack, gradient: Tensor, place: Place, head: int, dstate: int) -> None:
    """Each line is padded, so the last column of an odd dstate has a neighbour, which may hold anything."""
    address, tokens = place.of(gradient, head, 2 * place.pair), place.live if 2 * place.pair < dstate else 0
    for token in unrolled(TOKENS.count):
        if kernel.element.code == F32.code:
            raw[2 * token], raw[2 * token + 1] = global_float_pair_of_row_if(token < tokens, address)
        else:
            raw[2 * token] = global_float_if(token < tokens, address)
        address += gradient.strides[1]


@device
def _pair_of(raw: Floats, kernel: TurnBack, token: int) -> FloatPair:
    if kernel.element.code == F32.code:
        return raw[2 * token], raw[2 * token + 1]
    return unpack(kernel.element, bits_of(raw[2 * token]))


@device
def _add_head(
    totals: Floats, dangles: Floats, kernel: TurnBack, args: TurnBackArguments, place: Place, head: int, turns: bool
) -> None:
    """`turns` must be a constant."""
    scan, dims, is_wide = args.scan, args.scan.dims, kernel.element.code == F32.code
    raw_dk, raw_dq, raw_phases, torques, for_biases = (
        floats(PAIRS),
        floats(PAIRS),
        floats(TOKENS),
        floats(TOKENS),
        floats(QUAD),
    )
    _fetch(raw_dk, kernel, args.dk, place, head, dims.dstate)
    _fetch(raw_dq, kernel, args.dq, place, head, dims.dstate)
    start, phases = 0.0, phases_of(scan, place.span, head)
    if turns:
        for run in unrolled(TOKENS.count // RUN.count):
            token, is_live = place.span.token + place.first + run * RUN.count, run * RUN.count < place.live
            fetch_run(raw_phases, run, phases, token, place.pair, is_live, is_wide)
        start = global_float_if(place.live > 0, phases.start_at(place.span.token + (place.first & -CHUNK), place.pair))
    B_bias = load_bias(scan.inputs.B_bias, head, place.pair, dims.dstate)
    C_bias = load_bias(scan.inputs.C_bias, head, place.pair, dims.dstate)
    own_shares = place.of_lane(args.own_dt, head) * place.of_lane(args.g_dot_x, head)

    clear(for_biases)
    torque_sum = 0.0
    for token in unrolled(TOKENS.count):
        given = shared_float_quad(_inputs_at(kernel, token))
        B, C = plus((given[0], given[1]), B_bias), plus((given[2], given[3]), C_bias)
        dB, dC = _pair_of(raw_dk, kernel, token), _pair_of(raw_dq, kernel, token)
        if turns:
            direction = direction_of(start + added_phase(raw_phases, token, is_wide))
            is_whole = 2 * place.pair + 1 < dims.dstate
            dB = turned_back((dB[0], cuda.selp(is_whole, dB[1], 0.0)), direction)
            dC = turned_back((dC[0], cuda.selp(is_whole, dC[1], 0.0)), direction)
            torques[token] = torque(B, dB) + torque(C, dC)
            torque_sum += torques[token]
        own = cuda.shfl_sync(ALL_LANES, own_shares, token)  # the rotation cancels in q . k of one token
        found = (
            cuda.fma(own, C[0], dB[0]),
            cuda.fma(own, C[1], dB[1]),
            cuda.fma(own, B[0], dC[0]),
            cuda.fma(own, B[1], dC[1]),
        )
        for i in unrolled(4):
            totals[4 * token + i] += found[i]
            for_biases[i] += found[i]

    warp, warps = cuda.threadIdx.x // WARP, cuda.blockDim.x // WARP
    set_shared_float_quad(_exchange_at(kernel, head, warp)[0], quad_of(for_biases, 0))
    if turns:
        set_shared_float(_exchange_at(kernel, head, warp)[1], torque_sum)
        _grad_angles(dangles, torques, kernel, args, place, head)
    else:
        cuda.syncthreads()
    if warp == head & (warps - 1):
        _store_biases(kernel, args, place, head)


@device
def _grad_angles(
    dangles: Floats, torques: Floats, kernel: TurnBack, args: TurnBackArguments, place: Place, head: int
) -> None:
    """The block meets in here, after the loads have started."""
    span, angles, raw, ddt = place.span, args.scan.inputs.angles, words(TOKENS), floats(TOKENS)
    has_angle = (place.pair < args.scan.dims.nangles) & (place.live > 0)
    address, tokens = place.of(angles, head, place.pair), place.live if has_angle else 0
    for token in unrolled(TOKENS.count):
        raw[token] = load_bits(address, angles.dtype, token < tokens)
        address += angles.strides[1]
    known, dt = args.torques.at_boundaries, place.of_lane(args.scan.inputs.dt, head)
    boundary = known.at(
        span.extent.batch,
        boundary_of(args.scan.sequences, span.sequence, span.token, args.torques.length),
        head,
        place.pair,
    )
    entering, leaving = global_float_if(has_angle, boundary), global_float_if(has_angle, boundary + known.strides[1])
    whole = global_float_if(has_angle, args.torques.whole.at(span.sequence, head, place.pair, 0))
    cuda.syncthreads()

    total, later = 0.0, 0.0
    for warp in range(cuda.blockDim.x // WARP):
        theirs = shared_float(_exchange_at(kernel, head, warp)[1])
        total, later = total + theirs, later + cuda.selp(warp > cuda.threadIdx.x // WARP, theirs, 0.0)
    drift = (leaving - entering - total) * reciprocal(float(span.live()))  # for each token
    later += whole - leaving
    for step in unrolled(TOKENS.count):
        token = TOKENS.count - 1 - step
        later += torques[token]
        dadded = cuda.selp(token < tokens, cuda.fma(drift, float(place.live - token), later) * TURN, 0.0)
        rate = rate_of(to_float(raw[token], angles.dtype))
        ddt[token] = dadded * rate
        slope = cuda.shfl_sync(ALL_LANES, dt, token) * cuda.fma(rate, -2.0 * rate, 0.5)
        dangles[token] = cuda.fma(dadded, slope, dangles[token])
    if not args.shares_angles:
        _store_angles(dangles, args, place, span.extent.batch, head)
        clear(dangles)
    own_ddt = sum_of_own_row(ddt, 5)
    if cuda.laneid < min(TOKENS.count, place.live):
        token = span.token + place.first + cuda.laneid
        set_global_float(args.dturning_dt.at(place.tile, span.extent.batch, token, head), own_ddt)


@device
def _store_angles(dangles: Floats, args: TurnBackArguments, place: Place, batch: int, head: int) -> None:
    address = args.dangles.at(batch, place.span.token + place.first, head, place.pair)
    tokens = place.span.tokens - place.first if place.pair < args.scan.dims.nangles else 0
    for token in unrolled(TOKENS.count):
        store_element(address, args.dangles.dtype, token < tokens, dangles[token])
        address += args.dangles.strides[1]


@device
def _store_biases(kernel: TurnBack, args: TurnBackArguments, place: Place, head: int) -> None:
    dB, dC, dstate = (0.0, 0.0), (0.0, 0.0), args.scan.dims.dstate
    for warp in range(cuda.blockDim.x // WARP):
        theirs = shared_float_quad(_exchange_at(kernel, head, warp)[0])
        dB, dC = plus(dB, (theirs[0], theirs[1])), plus(dC, (theirs[2], theirs[3]))
    store_pair(vector_of(args.dB_bias, place.interval, head, dstate), 0, place.pair, dB)
    store_pair(vector_of(args.dC_bias, place.interval, head, dstate), 0, place.pair, dC)
