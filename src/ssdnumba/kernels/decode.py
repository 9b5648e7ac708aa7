"""One token. The time is that of moving the state in and out, so a thread asks for its part first."""

from ssdnumba.kernels.sequences import NO_ROW, pool_row
from ssdnumba.kernels.variants import Decode, DecodeArguments
from ssdnumba.ptx.arithmetic import bits_of, exp2, float_from_bits, fma, pack, select
from ssdnumba.ptx.memory import global_quad, set_global_quad
from ssdnumba.ptx.registers import Floats, Words, floats, words
from ssdnumba.ptx.threads import block_index, from_lane, from_lane_xor, lane_index, thread_index
from ssdnumba.runtime.language import F32, Count, device, unrolled
from ssdnumba.tiles.activations import LOG2E, silu, step_size
from ssdnumba.tiles.elements import decode, load_bits, load_element, load_or_zero, store_element, unpack
from ssdnumba.tiles.sizes import WARP
from ssdnumba.tiles.tensor import Matrix

ROWS, ROW_WORDS, QUAD = Count(Decode.rows), Count(4 * Decode.rows), Count(4)


def decode_step(kernel: Decode, args: DecodeArguments) -> None:
    warp, lanes = block_index() * (kernel.threads // WARP) + thread_index() // WARP, 1 << args.lane_bits
    if warp >= args.warps:
        return
    rest, part = warp // args.warps_per_head, warp % args.warps_per_head
    batch, head, place = rest // args.nheads, rest % args.nheads, lane_index() & (lanes - 1)
    first = ((part * WARP + lane_index()) >> args.lane_bits) * ROWS.count
    row, width = pool_row(args.indices, batch, args.pool), kernel.width.count
    channels = 0 if row == NO_ROW else args.headdim - first
    corner, strides = args.state.at(row, head, first, 0), args.state.strides
    state = Matrix(corner, kernel.state.code, strides[2], strides[3], channels, args.dstate)
    raw, B, C, sums = words(ROW_WORDS), floats(kernel.width), floats(kernel.width), floats(ROWS)
    _fetch(raw, B, C, kernel, args, state, batch, head, place * width)

    # Each of four lanes works out one row's scalars.
    steps, mine = args.steps, lane_index() % ROWS.count
    channel, is_real = first + mine, first + mine < args.headdim
    raw_dt = load_element(steps.dt.at(batch, head, channel, 0), steps.dt.dtype, is_real)
    x = load_element(args.x.at(batch, head, channel, 0), args.x.dtype, is_real)
    z = load_element(args.z.at(batch, head, channel, 0), args.z.dtype, is_real & args.z.present())
    A, skip = load_or_zero(steps.A, head, channel, is_real), load_or_zero(args.D, head, channel, is_real)
    dt = step_size(steps, raw_dt + load_or_zero(steps.bias, head, channel, is_real))
    decay = exp2(dt * A * LOG2E)

    for i in range(len(sums)):
        sums[i] = 0.0
    for start in range(0, args.dstate, lanes * width):
        column = start + place * width
        if start:
            _fetch(raw, B, C, kernel, args, state, batch, head, column)
        for i in unrolled(len(sums)):
            owner = lane_index() - mine + i
            factor = from_lane(decay if kernel.vectors else dt, owner)
            if not kernel.vectors:
                rate = load_element(steps.A.at(head, first + i, column, 0), steps.A.dtype, state.holds(i, column))
                factor = exp2(factor * rate * LOG2E)
            sums[i] += _update_row(kernel, state, raw, B, C, i, column, factor, from_lane(dt * x, owner))

    y = 0.0
    for i in unrolled(len(sums)):
        for bit in unrolled(5):
            if bit < args.lane_bits:
                sums[i] += from_lane_xor(sums[i], 1 << bit)
        y = select(i == mine, sums[i], y)
    y = fma(skip, x, y) * (silu(z) if args.z.present() else 1.0)
    wanted = is_real & (place < ROWS.count)
    store_element(args.y.at(batch, head, channel, 0), args.y.dtype, wanted, 0.0 if row == NO_ROW else y)


@device
def _fetch(
    raw: Words,
    B: Floats,
    C: Floats,
    kernel: Decode,
    args: DecodeArguments,
    state: Matrix,
    batch: int,
    head: int,
    column: int,
) -> None:
    for i in unrolled(ROWS.count):
        quad = 0, 0, 0, 0
        if not kernel.vectors:
            quad = load_bits(state.at(i, column), state.dtype, state.holds(i, column)), 0, 0, 0
        elif state.holds(i, column):
            quad = global_quad(state.at(i, column))
        raw[4 * i], raw[4 * i + 1], raw[4 * i + 2], raw[4 * i + 3] = quad
    group = head // args.heads_per_group
    for e in unrolled(len(B)):
        B[e] = load_element(args.B.at(batch, group, column + e, 0), args.B.dtype, column < args.dstate)
        C[e] = load_element(args.C.at(batch, group, column + e, 0), args.C.dtype, column < args.dstate)


@device
def _update_row(
    kernel: Decode, state: Matrix, raw: Words, B: Floats, C: Floats, row: int, column: int, decay: float, weight: float
) -> float:
    """Returns this thread's share of S C, from the state before it is rounded."""
    if not state.holds(row, column):
        return 0.0
    if not kernel.vectors:
        value = fma(decode(raw[4 * row], state.dtype), decay, weight * B[0])
        store_element(state.at(row, column), state.dtype, True, value)
        return value * C[0]
    quad, share = words(QUAD), 0.0
    for i in unrolled(len(quad)):
        if kernel.state.code == F32.code:
            value = fma(float_from_bits(raw[4 * row + i]), decay, weight * B[i])
            quad[i], share = bits_of(value), fma(value, C[i], share)
        else:
            low, high = unpack(kernel.state, raw[4 * row + i])
            low, high = fma(low, decay, weight * B[2 * i]), fma(high, decay, weight * B[2 * i + 1])
            quad[i], share = pack(kernel.state, low, high), fma(low, C[2 * i], fma(high, C[2 * i + 1], share))
    set_global_quad(state.at(row, column), (quad[0], quad[1], quad[2], quad[3]))
    return share
