"""The gradients of dt and log_decay, and each interval's share of those of A, D and dt_bias.

A warp takes one interval of one head. With a = dt A + log_decay, and the sums that the gradients of B and C left:

    da_t  = sum over i >= t of (r_i + row_i - dt_i column_i)  +  sum over j < t of dt_j v_j  +  e_last <S, E>
    ddt_t = v_t + column_t + (C_t . B_t) (g_t . x_t) + A da_t

Rows and columns add up the same float32 terms, so only float32 rounding cancels. The shorter
formula g . y - x . dx cancels 16-bit rounding, and is off by orders of magnitude under strong decay.
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import Count, device, to_double, to_single, unrolled
from ssdnumba.dsl.ptx.arithmetic import at_least, at_most, exp2, opaque
from ssdnumba.dsl.ptx.memory import (
    global_float_if,
    global_float_quad_if,
    set_global_float,
    set_shared_float,
    shared_float,
    shared_memory,
)
from ssdnumba.dsl.ptx.registers import Floats, Words, doubles, floats, words
from ssdnumba.dsl.ptx.threads import join_earlier_kernels, uniform
from ssdnumba.dsl.tiles.activations import LOG2E, LOG_DECAY_FLOOR, sigmoid, softplus
from ssdnumba.dsl.tiles.elements import load_bits, load_element, store_element, to_float
from ssdnumba.dsl.tiles.sizes import WARP, ceil_div
from ssdnumba.dsl.tiles.tensor import Tensor
from ssdnumba.dsl.tiles.warp_sums import running_sums, sum_lanes
from ssdnumba.ops.scan.kernels.arguments import GradBCJob
from ssdnumba.ops.scan.kernels.config import GradDt, GradDtArguments
from ssdnumba.ops.scan.kernels.decay import head_params
from ssdnumba.ops.scan.kernels.intervals import Interval, bc_diagonal_at, interval_at, term_sums_at

TOKENS = Count(4)  # in a lane


class TokenSums(NamedTuple):
    """Over a head's head tiles and the parts of dstate."""

    row: Floats  # with r
    column: Floats
    v: Floats
    g_dot_x: Floats
    C_dot_B: Floats


def grad_dt(kernel: GradDt, args: GradDtArguments) -> None:
    join_earlier_kernels(kernel)
    job, dt_params, blocks = args.job, args.job.dt_params, ceil_div(args.nheads, kernel.heads)
    interval = interval_at(job.intervals, job.sequences, cuda.blockIdx.x // blocks)
    head, first = _head_of_warp(kernel, args), cuda.laneid * TOKENS.count
    dt, slope, direct, logs, da = floats(TOKENS), floats(TOKENS), floats(TOKENS), floats(TOKENS), floats(TOKENS)
    sums = TokenSums(floats(TOKENS), floats(TOKENS), floats(TOKENS), floats(TOKENS), floats(TOKENS))
    constants, raw_dt = head_params(dt_params, interval.batch, head), words(TOKENS)
    _fetch_dt(raw_dt, kernel, args, interval)
    state_dot = _add_up_terms(sums, job, interval, head)
    for i in unrolled(TOKENS.count):
        moved_head, token = _moved_by_thread(kernel, i)
        set_shared_float(_staged_at(kernel, moved_head, token), to_float(raw_dt[i], dt_params.dt.dtype))
    cuda.syncthreads()

    head = _head_of_warp(kernel, args)
    staged, log_decay, dD = _staged_at(kernel, cuda.threadIdx.x // WARP, first), 0.0, 0.0
    for i in unrolled(TOKENS.count):
        is_real, given = first + i < interval.live, dt_params.log_decay
        biased = shared_float(staged + 4 * i) + constants.bias
        unclipped = softplus(biased) if dt_params.softplus else biased
        passes = is_real and dt_params.lower <= unclipped <= dt_params.upper
        dt[i] = at_most(at_least(unclipped, dt_params.lower), dt_params.upper) if is_real else 0.0
        slope[i] = (sigmoid(biased) if dt_params.softplus else 1.0) if passes else 0.0
        direct[i] = cuda.fma(0.0 if kernel.has_own_dt else sums.C_dot_B[i], sums.g_dot_x[i], sums.v[i] + sums.column[i])
        if kernel.has_own_dt:
            set_shared_float(staged + 2 * kernel.staged_bytes + 4 * i, sums.C_dot_B[i] * sums.g_dot_x[i])
            set_shared_float(staged + 3 * kernel.staged_bytes + 4 * i, sums.g_dot_x[i])
        extra = 0.0
        if given.present():
            extra = load_element(given.at(interval.batch, interval.token + first + i, head, 0), given.dtype, is_real)
        logs[i] = at_least(cuda.fma(dt[i], constants.A, extra), LOG_DECAY_FLOOR)
        log_decay, dD = log_decay + logs[i], dD + sums.g_dot_x[i]
    _fill_decay_gradients(da, sums, dt, across=exp2(sum_lanes(log_decay, 0, 4) * LOG2E) * sum_lanes(state_dot, 0, 4))

    dA, dbias = 0.0, 0.0
    for i in unrolled(TOKENS.count):
        if logs[i] == LOG_DECAY_FLOOR:  # nothing passes this token, so all that is left is rounding
            da[i] = 0.0
        ddt = cuda.fma(constants.A, da[i], direct[i]) * slope[i] if slope[i] != 0.0 else 0.0
        set_shared_float(staged + 4 * i, ddt)
        set_shared_float(staged + kernel.staged_bytes + 4 * i, da[i] if first + i < interval.live else 0.0)
        dA, dbias = cuda.fma(dt[i], da[i], dA), dbias + ddt
    cuda.syncthreads()
    _store_staged(kernel, args, args.ddt, 0, interval)
    if args.dlog_decay.present():
        _store_staged(kernel, args, args.dlog_decay, kernel.staged_bytes, interval)
    if kernel.has_own_dt:
        _store_staged(kernel, args, args.down_dt, 2 * kernel.staged_bytes, interval)
    if kernel.has_own_dt and args.g_dot_x.present():
        _store_staged(kernel, args, args.g_dot_x, 3 * kernel.staged_bytes, interval)
    dA, dbias, dD = sum_lanes(dA, 0, 4), sum_lanes(dbias, 0, 4), sum_lanes(dD, 0, 4)
    if cuda.laneid == 0:
        set_global_float(args.dA.at(interval.number, head, 0, 0), dA)
        set_global_float(args.dbias.at(interval.number, head, 0, 0), dbias)
    if args.dD.strides[2] != 0:
        _skip_gradient_by_channel(args, interval, head)
    elif cuda.laneid == 0:
        set_global_float(args.dD.at(interval.number, head, 0, 0), dD)


@device
def _fill_decay_gradients(da: Floats, sums: TokenSums, dt: Floats, across: float) -> None:
    """The first token's, and then the steps from each token to the next.

    The last token's v may dwarf every da, so a sum must not take it in and subtract it again.
    """
    steps, first, step = doubles(TOKENS), to_double(0.0), to_double(0.0)
    for i in unrolled(TOKENS.count):
        later = to_double(sums.row[i]) - to_double(dt[i]) * sums.column[i]
        steps[i], first, step = step, first + later, to_double(dt[i]) * sums.v[i] - later
    steps[0] = cuda.selp(cuda.laneid == 0, sum_lanes(first, 0, 4), cuda.shfl_up_sync(ALL_LANES, step, 1))
    running_sums(steps, 5)
    for i in unrolled(TOKENS.count):
        da[i] = to_single(steps[i]) + across


@device
def _first_head(kernel: GradDt, args: GradDtArguments) -> int:
    block = opaque(cuda.blockIdx.x)  # kept through the loop over the terms, the heads would spill
    return block % ceil_div(args.nheads, kernel.heads) * kernel.heads


@device
def _head_of_warp(kernel: GradDt, args: GradDtArguments) -> int:
    """A spare warp repeats the last head."""
    return uniform(min(_first_head(kernel, args) + opaque(cuda.threadIdx.x) // WARP, args.nheads - 1))


@device
def _staged_at(kernel: GradDt, head: int, token: int) -> int:
    """dt and its gradient pass through shared memory, because in global memory the heads are neighbours."""
    return shared_memory() + head * kernel.pitch + 4 * token


@device
def _moved_by_thread(kernel: GradDt, i: int) -> tuple[int, int]:
    """A head of the block, and a token of the interval."""
    thread = opaque(cuda.threadIdx.x)  # kept from the load to the store, these would spill
    return thread % kernel.heads, thread // kernel.heads + i * WARP


@device
def _fetch_dt(bits: Words, kernel: GradDt, args: GradDtArguments, interval: Interval) -> None:
    source, (head, token) = args.job.dt_params.dt, _moved_by_thread(kernel, 0)
    address = source.at(
        interval.batch, interval.token + token, min(_first_head(kernel, args) + head, args.nheads - 1), 0
    )
    for i in unrolled(TOKENS.count):
        bits[i] = load_bits(address, source.dtype, token + i * WARP < interval.live)
        address += WARP * source.strides[1]


@device
def _store_staged(kernel: GradDt, args: GradDtArguments, target: Tensor, offset: int, interval: Interval) -> None:
    first_head, (head, token) = _first_head(kernel, args), _moved_by_thread(kernel, 0)
    address = target.at(interval.batch, interval.token + token, first_head + head, 0)
    tokens = interval.tokens - token if first_head + head < args.nheads else 0
    for i in unrolled(TOKENS.count):
        value = shared_float(_staged_at(kernel, head, token + i * WARP) + offset)
        store_element(address, target.dtype, i * WARP < tokens, value)
        address += WARP * target.strides[1]


@device
def _add_up_terms(totals: TokenSums, job: GradBCJob, interval: Interval, head: int) -> float:
    """Returns this lane's share of <S, E>. The loop has no branch, so that all of a term's loads overlap."""
    sums, head_tiles, state_dot, part = job.sums, job.heads.head_tiles_per_head, 0.0, 0
    group, first_term = head * head_tiles // job.heads.head_tiles_per_group, head * head_tiles * sums.parts
    left, ours = interval.live - cuda.laneid * TOKENS.count, 16 * cuda.laneid
    for i in unrolled(TOKENS.count):
        totals.row[i] = totals.column[i] = totals.v[i] = totals.g_dot_x[i] = totals.C_dot_B[i] = 0.0
    for index in range(head_tiles * sums.parts if interval.live else 0):
        share = global_float_if(cuda.laneid < 8, sums.states.at(interval.number, first_term + index, cuda.laneid, 0))
        term = term_sums_at(job, interval, first_term + index)
        row, v = global_float_quad_if(left > 0, term.row + ours), global_float_quad_if(left > 0, term.v + ours)
        column = global_float_quad_if(left > 0, term.column + ours)
        # Every part has the same g . x, and every head tile the same C . B.
        g_dot_x = global_float_quad_if((left > 0) & (part == 0), term.g_dot_x + ours)
        C_dot_B = global_float_quad_if((left > 0) & (index == part), bc_diagonal_at(job, interval, part, group) + ours)
        for i in unrolled(TOKENS.count):
            if i < left:
                totals.row[i] += row[i]
                totals.column[i] += column[i]
                totals.v[i] += v[i]
                totals.g_dot_x[i] += g_dot_x[i]
                totals.C_dot_B[i] += C_dot_B[i]
        state_dot, part = state_dot + share, part + 1 if part + 1 < sums.parts else 0
    return state_dot


@device
def _skip_gradient_by_channel(args: GradDtArguments, interval: Interval, head: int) -> None:
    g, x = args.job.sides[0].values, args.job.sides[1].values
    for channel in range(cuda.laneid, args.job.heads.headdim, WARP):
        total = 0.0
        for token in range(interval.token, interval.token + interval.live):
            left = load_element(g.at(interval.batch, token, head, channel), g.dtype, wanted=True)
            total = cuda.fma(
                left, load_element(x.at(interval.batch, token, head, channel), x.dtype, wanted=True), total
            )
        set_global_float(args.dD.at(interval.number, head, channel, 0), total)
