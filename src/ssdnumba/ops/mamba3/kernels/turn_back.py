"""For a scan that wrote each head's dk and dq: their torques, and the gradients of B, C and their biases.

A warp takes one run of tokens, and a lane one pair of columns.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import Count, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import opaque
from ssdnumba.dsl.ptx.memory import FloatQuad, set_shared_float_quad, shared_float_quad, shared_memory
from ssdnumba.dsl.ptx.registers import Floats, floats
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.elements import load_at
from ssdnumba.dsl.tiles.fragments import clear
from ssdnumba.dsl.tiles.phases import RUN, TILE_ANGLES
from ssdnumba.dsl.tiles.quads import QUAD, quad_of
from ssdnumba.dsl.tiles.rotations import load_pair, store_pair, store_torques, torque, turned_back
from ssdnumba.dsl.tiles.sequences import Span, chunk_in_row, span_at
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, WARP, ceil_div
from ssdnumba.dsl.tiles.tensor import Matrix, Tensor, tokens_of, vector_of
from ssdnumba.ops.mamba3.kernels.config import TurnBack, TurnBackArguments
from ssdnumba.ops.mamba3.kernels.terms import RUN_PAIRS, load_bias, load_directions, pair_of, plus, record_of

THREADS, INPUTS_OFFSET = TurnBack.threads, TurnBack.inputs_offset
BOTH_SIDES = Count(2 * RUN_PAIRS.count)  # for each token, a pair of B and then one of C


def turn_back(kernel: TurnBack, args: TurnBackArguments) -> None:
    join_earlier_kernels(kernel)
    dims, totals = args.scan.dims, floats(BOTH_SIDES)
    groups = dims.nheads // dims.heads_per_group
    tiles = ceil_div(dims.dstate, TILE)
    rest, tile = cuda.blockIdx.x // tiles, cuda.blockIdx.x % tiles
    chunk, group = rest // groups, rest % groups
    pair = tile * TILE_ANGLES + cuda.laneid
    span = span_at(args.scan.sequences, chunk, CHUNK)
    for token in unrolled(RUN.count):
        B = load_pair(_run_of(args.scan.inputs.B, span, span.live(), group, dims.dstate), token, pair)
        C = load_pair(_run_of(args.scan.inputs.C, span, span.live(), group, dims.dstate), token, pair)
        set_shared_float_quad(_inputs_at(token), (B[0], B[1], C[0], C[1]))
    clear(totals)
    for head in range(group * dims.heads_per_group, (group + 1) * dims.heads_per_group):
        sums = shared_memory() + 16 * ((head & 1) * kernel.threads + cuda.laneid)
        set_shared_float_quad(
            sums + 16 * (cuda.threadIdx.x & -WARP), _add_head(totals, args, span, opaque(head), opaque(tile))
        )
        cuda.syncthreads()
        if cuda.threadIdx.x < WARP:
            dB, dC = (0.0, 0.0), (0.0, 0.0)
            for warp in range(opaque(kernel.threads // WARP)):
                theirs = shared_float_quad(sums + 16 * WARP * warp)
                dB, dC = plus(dB, (theirs[0], theirs[1])), plus(dC, (theirs[2], theirs[3]))
            store_pair(vector_of(args.dB_bias, chunk, head, dims.dstate), 0, pair, dB)
            store_pair(vector_of(args.dC_bias, chunk, head, dims.dstate), 0, pair, dC)
    span = span_at(args.scan.sequences, opaque(chunk), CHUNK)  # kept through the loop, it would spill
    for token in unrolled(RUN.count):
        store_pair(_run_of(args.dB, span, span.tokens, group, dims.dstate), token, pair, pair_of(totals, 2 * token))
        store_pair(_run_of(args.dC, span, span.tokens, group, dims.dstate), token, pair, pair_of(totals, 2 * token + 1))


@device
def _inputs_at(token: int) -> int:
    """This thread's own B and C, which leave their registers to the loads."""
    return shared_memory() + INPUTS_OFFSET + 16 * (token * THREADS + cuda.threadIdx.x)


@device
def _first_token() -> int:
    return opaque(cuda.threadIdx.x) // WARP * RUN.count  # hoisted addresses would spill


@device
def _run_of(tensor: Tensor, span: Span, tokens: int, head: int, dstate: int) -> Matrix:
    return tokens_of(tensor, span.extent.batch, span.token + _first_token(), tokens - _first_token(), head, dstate)


@device
def _add_head(totals: Floats, args: TurnBackArguments, span: Span, head: int, tile: int) -> FloatQuad:
    """Returns this thread's sums for the two biases."""
    scan, dstate, batch = args.scan, args.scan.dims.dstate, span.extent.batch
    first = _first_token()
    directions, torques, sums = floats(RUN_PAIRS), floats(RUN), floats(QUAD)
    pair = tile * TILE_ANGLES + cuda.laneid
    dk, dq = _run_of(args.dk, span, span.live(), head, dstate), _run_of(args.dq, span, span.live(), head, dstate)
    B_bias = load_bias(scan.inputs.B_bias, head, pair, dstate)
    C_bias = load_bias(scan.inputs.C_bias, head, pair, dstate)
    load_directions(directions, scan, record_of(scan, span, head), tile, first, first < span.live())
    ours = span.token + first + cuda.laneid
    is_live = cuda.laneid < min(RUN.count, dk.rows)
    own_shares = load_at(args.own_dt, batch, ours, head, is_live) * load_at(args.g_dot_x, batch, ours, head, is_live)
    clear(sums)
    for token in unrolled(RUN.count):
        given = shared_float_quad(_inputs_at(token))
        B, C = plus((given[0], given[1]), B_bias), plus((given[2], given[3]), C_bias)
        dB = turned_back(load_pair(dk, token, pair), pair_of(directions, token))
        dC = turned_back(load_pair(dq, token, pair), pair_of(directions, token))
        torques[token] = torque(B, dB) + torque(C, dC)
        own = cuda.shfl_sync(ALL_LANES, own_shares, token)  # the rotation cancels in q . k of one token
        found = (
            cuda.fma(own, C[0], dB[0]),
            cuda.fma(own, C[1], dB[1]),
            cuda.fma(own, B[0], dC[0]),
            cuda.fma(own, B[1], dC[1]),
        )
        for i in unrolled(4):
            totals[4 * token + i] += found[i]
            sums[i] += found[i]
    if tile < scan.phases.tiles and first < span.live():
        chunk = chunk_in_row(scan.sequences, span.sequence, span.token)
        store_torques(args.torques, args.torques.at(batch, head, chunk, tile), first, quad_of(torques, 0))
    return quad_of(sums, 0)
