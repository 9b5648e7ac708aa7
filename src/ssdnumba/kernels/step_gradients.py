"""The gradient of dt, and each span's share of those of A, D and dt_bias. A warp takes one span of one head.

With a = dt A, and the sums that the gradients of B and C left:

    da_t  = sum over i >= t of (r_i + row_i - dt_i column_i)  +  sum over j < t of dt_j v_j  +  e_last <S, E>
    ddt_t = v_t + column_t + (C_t . B_t) (g_t . x_t) + A da_t

Rows and columns add up the same float32 terms, so only float32 rounding cancels. The shorter
formula g . y - x . dx cancels 16-bit rounding, and is off by orders of magnitude under strong decay.
"""

from ssdnumba.kernels.arguments import B_SIDE, C_SIDE, KeyWork
from ssdnumba.kernels.spans import Span, span_at
from ssdnumba.kernels.variants import StepGradientArguments, StepGradients
from ssdnumba.ptx.arithmetic import at_least, exp2, fma
from ssdnumba.ptx.memory import global_float, global_float_pair, set_global_float
from ssdnumba.ptx.registers import doubles, floats
from ssdnumba.ptx.threads import block_index, lane_index, thread_index
from ssdnumba.runtime.language import Count, device, to_double, to_single, unrolled
from ssdnumba.tiles.activations import LOG2E, sigmoid, softplus, step_size
from ssdnumba.tiles.decay import LOG_DECAY_FLOOR, head_steps
from ssdnumba.tiles.elements import load_element, store_element
from ssdnumba.tiles.scan import running_sums, sum_lanes
from ssdnumba.tiles.sizes import WARP, ceil_div

TOKENS = Count(4)  # in a lane


def step_gradients(kernel: StepGradients, args: StepGradientArguments) -> None:
    work, steps, blocks = args.work, args.work.steps, ceil_div(args.nheads, kernel.threads // WARP)
    head = block_index() % blocks * (kernel.threads // WARP) + thread_index() // WARP
    if head >= args.nheads:
        return
    span = span_at(work.spans, work.sequences, block_index() // blocks)
    constants, first = head_steps(steps, span.batch, head), lane_index() * TOKENS.count
    dt, slope, direct, later, earlier = floats(TOKENS), floats(TOKENS), floats(TOKENS), doubles(TOKENS), doubles(TOKENS)
    logs, own_later, own_earlier, log_decay, dD = floats(TOKENS), doubles(TOKENS), doubles(TOKENS), 0.0, 0.0
    for i in unrolled(TOKENS.count):
        token, is_real = span.token + first + i, first + i < span.live
        biased = load_element(steps.dt.at(span.batch, token, head, 0), steps.dt.dtype, is_real) + constants.bias
        unclipped = softplus(biased) if steps.softplus else biased
        passes = is_real and steps.lower <= unclipped <= steps.upper
        dt[i] = step_size(steps, biased) if is_real else 0.0
        slope[i] = (sigmoid(biased) if steps.softplus else 1.0) if passes else 0.0
        row, g_dot_x, v, column, C_dot_B = _sums_at(work, span, head, token) if is_real else (0.0, 0.0, 0.0, 0.0, 0.0)
        direct[i] = fma(C_dot_B, g_dot_x, v + column)
        later[i] = own_later[i] = to_double(row) - to_double(dt[i]) * column
        earlier[i] = own_earlier[i] = to_double(dt[i]) * v
        given = steps.log_decay
        extra = load_element(given.at(span.batch, token, head, 0), given.dtype, is_real and given.present())
        logs[i] = at_least(fma(dt[i], constants.A, extra), LOG_DECAY_FLOOR)
        log_decay += logs[i]
        dD += g_dot_x
    across = exp2(sum_lanes(log_decay, 0, 4) * LOG2E) * _state_dot(work, span, head)
    all_later = running_sums(later, 5)
    running_sums(earlier, 5)

    dA, dbias = 0.0, 0.0
    for i in unrolled(TOKENS.count):
        da = to_single(all_later - later[i] + own_later[i] + (earlier[i] - own_earlier[i])) + across
        da = 0.0 if logs[i] == LOG_DECAY_FLOOR else da  # nothing passes this token, so all that is left is rounding
        ddt = fma(constants.A, da, direct[i]) * slope[i] if slope[i] != 0.0 else 0.0
        address = args.ddt.at(span.batch, span.token + first + i, head, 0)
        store_element(address, args.ddt.dtype, first + i < span.tokens, ddt)
        dA, dbias = fma(dt[i], da, dA), dbias + ddt
    dA, dbias, dD = sum_lanes(dA, 0, 4), sum_lanes(dbias, 0, 4), sum_lanes(dD, 0, 4)
    if lane_index() == 0:
        set_global_float(args.dA.at(span.number, head, 0, 0), dA)
        set_global_float(args.dbias.at(span.number, head, 0, 0), dbias)
    if args.dD.strides[2] != 0:
        _skip_gradient_by_channel(args, span, head)
    elif lane_index() == 0:
        set_global_float(args.dD.at(span.number, head, 0, 0), dD)


@device
def _sums_at(work: KeyWork, span: Span, head: int, token: int) -> tuple[float, float, float, float, float]:
    sums, strips = work.sums, work.heads.strips_per_head
    row, g_dot_x, v, column, C_dot_B = 0.0, 0.0, 0.0, 0.0, 0.0
    for part in range(sums.parts):
        C_dot_B += global_float(sums.keys.at(span.batch, token, head * strips // work.heads.strips_per_group, part))
        for strip in range(head * strips, (head + 1) * strips):
            of_C = global_float_pair(sums.tokens.at(C_SIDE, strip * sums.parts + part, span.batch, token))
            of_B = global_float_pair(sums.tokens.at(B_SIDE, strip * sums.parts + part, span.batch, token))
            row, v, column = row + of_C[0], v + of_B[0], column + of_B[1]
            g_dot_x += of_C[1] if part == 0 else 0.0  # every part has the same
    return row, g_dot_x, v, column, C_dot_B


@device
def _state_dot(work: KeyWork, span: Span, head: int) -> float:
    terms, share = work.heads.strips_per_head * work.sums.parts, 0.0
    for index in range(lane_index(), 8 * terms if span.live else 0, WARP):
        share += global_float(work.sums.states.at(span.number, head * terms + (index >> 3), index & 7, 0))
    return sum_lanes(share, 0, 4)


@device
def _skip_gradient_by_channel(args: StepGradientArguments, span: Span, head: int) -> None:
    g, x = args.work.sides[0].values, args.work.sides[1].values
    for channel in range(lane_index(), args.work.heads.headdim, WARP):
        total = 0.0
        for token in range(span.token, span.token + span.live):
            left = load_element(g.at(span.batch, token, head, channel), g.dtype, True)
            total = fma(left, load_element(x.at(span.batch, token, head, channel), x.dtype, True), total)
        set_global_float(args.dD.at(span.number, head, channel, 0), total)
