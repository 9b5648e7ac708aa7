"""The gradient of dt, and each span's share of those of A, D and dt_bias. A warp takes one span of one head.

With a = dt A, and the sums that the gradients of B and C left:

    da_t  = sum over i >= t of (r_i + row_i - dt_i column_i)  +  sum over j < t of dt_j v_j  +  e_last <S, E>
    ddt_t = v_t + column_t + (C_t . B_t) (g_t . x_t) + A da_t

Rows and columns add up the same float32 terms, so only float32 rounding cancels. The shorter
formula g . y - x . dx cancels 16-bit rounding, and is off by orders of magnitude under strong decay.
"""

from typing import NamedTuple

from ssdnumba.kernels.arguments import B_SIDE, C_SIDE, KeyWork
from ssdnumba.kernels.spans import Span, leaving_unit, span_at
from ssdnumba.kernels.variants import StepGradientArguments, StepGradients
from ssdnumba.ptx.arithmetic import at_least, exp2, fma, select
from ssdnumba.ptx.memory import (
    global_float_if,
    global_float_pair,
    global_float_pair_if,
    set_global_float,
    set_shared_float,
    shared_float,
    shared_memory,
)
from ssdnumba.ptx.registers import Floats, Words, doubles, floats, words
from ssdnumba.ptx.threads import block_index, lane_index, sync_block, thread_index
from ssdnumba.runtime.language import Count, device, to_double, to_single, unrolled
from ssdnumba.tiles.activations import LOG2E, sigmoid, softplus, step_size
from ssdnumba.tiles.decay import LOG_DECAY_FLOOR, head_steps
from ssdnumba.tiles.elements import decode, load_bits, load_element, store_element
from ssdnumba.tiles.fragments import clear
from ssdnumba.tiles.scan import running_sums, sum_lanes
from ssdnumba.tiles.sizes import WARP, ceil_div

TOKENS = Count(4)  # in a lane


class TokenSums(NamedTuple):
    """Over a head's strips and the parts of dstate."""

    row: Floats  # with r
    column: Floats
    v: Floats
    g_dot_x: Floats
    C_dot_B: Floats


def step_gradients(kernel: StepGradients, args: StepGradientArguments) -> None:
    work, steps, blocks = args.work, args.work.steps, ceil_div(args.nheads, kernel.heads)
    span = span_at(work.spans, work.sequences, block_index() // blocks)
    first_head, first = block_index() % blocks * kernel.heads, lane_index() * TOKENS.count
    head = min(first_head + thread_index() // WARP, args.nheads - 1)  # a spare warp repeats the last head
    dt, slope, direct, logs = floats(TOKENS), floats(TOKENS), floats(TOKENS), floats(TOKENS)
    later, earlier, own_later, own_earlier = doubles(TOKENS), doubles(TOKENS), doubles(TOKENS), doubles(TOKENS)
    sums = TokenSums(floats(TOKENS), floats(TOKENS), floats(TOKENS), floats(TOKENS), floats(TOKENS))
    constants, raw_dt = head_steps(steps, span.batch, head), words(TOKENS)
    _fetch_steps(raw_dt, kernel, args, span, first_head)
    state_dot = _add_up_terms(sums, work, span, head)
    for i in unrolled(TOKENS.count):
        moved_head, token = _moved_by_thread(kernel, i)
        set_shared_float(_staged_at(kernel, moved_head, token), decode(raw_dt[i], steps.dt.dtype))
    sync_block()

    staged, log_decay, dD = _staged_at(kernel, thread_index() // WARP, first), 0.0, 0.0
    for i in unrolled(TOKENS.count):
        is_real, biased, given = first + i < span.live, shared_float(staged + 4 * i) + constants.bias, steps.log_decay
        unclipped = softplus(biased) if steps.softplus else biased
        passes = is_real and steps.lower <= unclipped <= steps.upper
        dt[i] = step_size(steps, biased) if is_real else 0.0
        slope[i] = (sigmoid(biased) if steps.softplus else 1.0) if passes else 0.0
        direct[i] = fma(sums.C_dot_B[i], sums.g_dot_x[i], sums.v[i] + sums.column[i])
        later[i] = own_later[i] = to_double(sums.row[i]) - to_double(dt[i]) * sums.column[i]
        earlier[i] = own_earlier[i] = to_double(dt[i]) * sums.v[i]
        extra = 0.0
        if given.present():
            extra = load_element(given.at(span.batch, span.token + first + i, head, 0), given.dtype, is_real)
        logs[i] = at_least(fma(dt[i], constants.A, extra), LOG_DECAY_FLOOR)
        log_decay, dD = log_decay + logs[i], dD + sums.g_dot_x[i]
    across = exp2(sum_lanes(log_decay, 0, 4) * LOG2E) * sum_lanes(state_dot, 0, 4)
    all_later = running_sums(later, 5)
    running_sums(earlier, 5)

    dA, dbias = 0.0, 0.0
    for i in unrolled(TOKENS.count):
        da = to_single(all_later - later[i] + own_later[i] + (earlier[i] - own_earlier[i])) + across
        da = 0.0 if logs[i] == LOG_DECAY_FLOOR else da  # nothing passes this token, so all that is left is rounding
        ddt = fma(constants.A, da, direct[i]) * slope[i] if slope[i] != 0.0 else 0.0
        set_shared_float(staged + 4 * i, ddt)
        dA, dbias = fma(dt[i], da, dA), dbias + ddt
    sync_block()
    _store_staged(kernel, args, span, first_head)
    dA, dbias, dD = sum_lanes(dA, 0, 4), sum_lanes(dbias, 0, 4), sum_lanes(dD, 0, 4)
    if lane_index() == 0:
        set_global_float(args.dA.at(span.number, head, 0, 0), dA)
        set_global_float(args.dbias.at(span.number, head, 0, 0), dbias)
    if args.dD.strides[2] != 0:
        _skip_gradient_by_channel(args, span, head)
    elif lane_index() == 0:
        set_global_float(args.dD.at(span.number, head, 0, 0), dD)


@device
def _staged_at(kernel: StepGradients, head: int, token: int) -> int:
    """dt and its gradient pass through shared memory, because in global memory the heads are neighbours."""
    return shared_memory() + head * kernel.pitch + 4 * token


@device
def _moved_by_thread(kernel: StepGradients, i: int) -> tuple[int, int]:
    """A head of the block, and a token of the span."""
    return thread_index() % kernel.heads, thread_index() // kernel.heads + i * WARP


@device
def _fetch_steps(bits: Words, kernel: StepGradients, args: StepGradientArguments, span: Span, first_head: int) -> None:
    source = args.work.steps.dt
    for i in unrolled(TOKENS.count):
        head, token = _moved_by_thread(kernel, i)
        address = source.at(span.batch, span.token + token, min(first_head + head, args.nheads - 1), 0)
        bits[i] = load_bits(address, source.dtype, token < span.live)


@device
def _store_staged(kernel: StepGradients, args: StepGradientArguments, span: Span, first_head: int) -> None:
    for i in unrolled(TOKENS.count):
        head, token = _moved_by_thread(kernel, i)
        address = args.ddt.at(span.batch, span.token + token, first_head + head, 0)
        wanted = (token < span.tokens) & (first_head + head < args.nheads)
        store_element(address, args.ddt.dtype, wanted, shared_float(_staged_at(kernel, head, token)))


@device
def _add_up_terms(totals: TokenSums, work: KeyWork, span: Span, head: int) -> float:
    """Returns this lane's share of <S, E>. The loop has no branch, so that all of a term's loads overlap."""
    sums, strips, state_dot = work.sums, work.heads.strips_per_head, 0.0
    group, first_term = head * strips // work.heads.strips_per_group, head * strips * sums.parts
    token = span.token + lane_index() * TOKENS.count
    for vector in totals:
        clear(vector)
    for index in range(strips * sums.parts if span.live else 0):
        term, part = first_term + index, index % sums.parts
        of_C, of_B = sums.tokens.at(C_SIDE, term, span.batch, token), sums.tokens.at(B_SIDE, term, span.batch, token)
        shares = global_float_pair(sums.states.at(span.number, term, lane_index(), 0))
        unit = leaving_unit(work.spans, span, term // sums.parts, part)
        for i in unrolled(TOKENS.count):
            is_real = token + i < span.token + span.live
            row, g_dot_x = global_float_pair_if(is_real, of_C + 8 * i)
            v, column = global_float_pair_if(is_real, of_B + 8 * i)
            totals.row[i] += row
            totals.column[i] += column
            totals.v[i] += v
            totals.g_dot_x[i] += select(part == 0, g_dot_x, 0.0)  # every part has the same
            is_new = is_real & (index == part)  # and every strip has the same C . B
            totals.C_dot_B[i] += global_float_if(is_new, sums.keys.at(span.batch, token + i, group, part))
        state_dot += (shares[0] + shares[1]) * unit
    return state_dot


@device
def _skip_gradient_by_channel(args: StepGradientArguments, span: Span, head: int) -> None:
    g, x = args.work.sides[0].values, args.work.sides[1].values
    for channel in range(lane_index(), args.work.heads.headdim, WARP):
        total = 0.0
        for token in range(span.token, span.token + span.live):
            left = load_element(g.at(span.batch, token, head, channel), g.dtype, True)
            total = fma(left, load_element(x.at(span.batch, token, head, channel), x.dtype, True), total)
        set_global_float(args.dD.at(span.number, head, channel, 0), total)
