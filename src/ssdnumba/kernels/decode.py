"""One token. The time is that of moving the state in and out, so a thread asks for its part first."""

from ssdnumba.kernels.sequences import NO_ROW, pool_row
from ssdnumba.kernels.variants import Decode, DecodeArguments
from ssdnumba.ptx.arithmetic import bits_of, exp2, float_from_bits, fma, pack, select
from ssdnumba.ptx.memory import global_float_if, global_float_quad_if, prefetch, set_global_quad
from ssdnumba.ptx.registers import Floats, floats, words
from ssdnumba.ptx.threads import (
    block_index,
    from_lane,
    from_lane_xor,
    lane_index,
    let_next_kernel_start,
    thread_index,
    wait_for_earlier_kernels,
)
from ssdnumba.runtime.language import BF16, F16, F32, Count, device, unrolled
from ssdnumba.tiles.activations import LOG2E, silu, step_size
from ssdnumba.tiles.elements import decode, load_bits, load_element, load_or_zero, store_element, unpack
from ssdnumba.tiles.fragments import clear
from ssdnumba.tiles.quads import QUAD, quad_of, set_quad
from ssdnumba.tiles.sizes import WARP
from ssdnumba.tiles.tensor import Matrix, Tensor

ROWS, ROW_WORDS = Count(Decode.rows), Count(4 * Decode.rows)


def decode_step(kernel: Decode, args: DecodeArguments) -> None:
    warp, lanes = block_index() * (kernel.threads // WARP) + thread_index() // WARP, 1 << args.lane_bits
    rest, part = warp // args.warps_per_head, warp % args.warps_per_head
    batch, head, place = rest // args.nheads, rest % args.nheads, lane_index() & (lanes - 1)
    first, group = ((part * WARP + lane_index()) >> args.lane_bits) * kernel.rows, head // args.heads_per_group
    mine, width, steps = lane_index() % kernel.rows, kernel.width.count, args.steps  # a lane has one row's scalars
    if kernel.starts_early:
        let_next_kernel_start()
        if warp < args.warps and not args.indices.present():
            early = _rows_of_thread(kernel, args, batch, head, first)
            if early.holds(mine, (place - mine) * width):
                prefetch(early.at(mine, (place - mine) * width))  # L2 stays coherent with the kernel before
        wait_for_earlier_kernels()
    if warp >= args.warps:
        return
    row = pool_row(args.indices, batch, args.pool)
    state = _rows_of_thread(kernel, args, row, head, first)
    raw, sums = floats(ROW_WORDS), floats(ROWS)
    B, C = floats(kernel.width), floats(kernel.width)
    channel, is_real = first + mine, first + mine < args.headdim

    clear(sums)
    x, z, skip = 0.0, 0.0, 0.0
    for start in range(0, args.dstate, lanes * width):  # usually once. All loads come before the first use of one
        column = start + place * width
        _fetch_state(raw, kernel, state, column)
        _fetch_keys(B, args, args.B, batch, group, column)
        _fetch_keys(C, args, args.C, batch, group, column)
        raw_dt = load_element(steps.dt.at(batch, head, channel, 0), steps.dt.dtype, is_real)
        x = load_element(args.x.at(batch, head, channel, 0), args.x.dtype, is_real)
        z = load_element(args.z.at(batch, head, channel, 0), args.z.dtype, is_real & args.z.present())
        A, skip = load_or_zero(steps.A, head, channel, is_real), load_or_zero(args.D, head, channel, is_real)
        dt = step_size(steps, raw_dt + load_or_zero(steps.bias, head, channel, is_real))
        decay = exp2(dt * A * LOG2E)
        if args.keys_in_pairs:
            _unpack_keys(B, args.B.dtype)
            _unpack_keys(C, args.C.dtype)
        for i in unrolled(len(sums)):
            owner = lane_index() - mine + i
            factor = from_lane(decay if kernel.vectors else dt, owner)
            if not kernel.vectors:
                rate = load_element(steps.A.at(head, first + i, column, 0), steps.A.dtype, state.holds(i, column))
                factor = exp2(factor * rate * LOG2E)
            sums[i] += _update_row(kernel, state, raw, B, C, i, column, factor, from_lane(dt * x, owner))

    y = fma(skip, x, _sum_of_own_row(sums, args.lane_bits)) * (silu(z) if args.z.present() else 1.0)
    wanted = is_real & (place < kernel.rows)
    store_element(args.y.at(batch, head, channel, 0), args.y.dtype, wanted, 0.0 if row == NO_ROW else y)


@device
def _rows_of_thread(kernel: Decode, args: DecodeArguments, row: int, head: int, first: int) -> Matrix:
    strides, channels = args.state.strides, 0 if row == NO_ROW else args.headdim - first
    return Matrix(args.state.at(row, head, first, 0), kernel.state.code, strides[2], strides[3], channels, args.dstate)


@device
def _fetch_state(raw: Floats, kernel: Decode, state: Matrix, column: int) -> None:
    """Its bits, whatever its dtype."""
    for i in unrolled(kernel.rows):
        address, wanted = state.at(i, column), state.holds(i, column)
        if kernel.vectors:
            set_quad(raw, i, global_float_quad_if(wanted, address))
        else:
            raw[4 * i] = float_from_bits(load_bits(address, state.dtype, wanted))


@device
def _fetch_keys(values: Floats, args: DecodeArguments, keys: Tensor, batch: int, group: int, column: int) -> None:
    """Pairs arrive as bits, for `_unpack_keys`."""
    address, wanted = keys.at(batch, group, column, 0), column < args.dstate
    clear(values)
    if args.keys_in_pairs:
        for pair in unrolled(len(values) // 2):
            values[2 * pair] = global_float_if(wanted, address + 4 * pair)
    else:
        for e in unrolled(len(values)):
            values[e] = load_element(address + e * keys.strides[2], keys.dtype, wanted)


@device
def _unpack_keys(values: Floats, dtype: int) -> None:
    for pair in unrolled(len(values) // 2):
        bits = bits_of(values[2 * pair])
        values[2 * pair], values[2 * pair + 1] = unpack(BF16, bits) if dtype == BF16.code else unpack(F16, bits)


@device
def _sum_of_own_row(sums: Floats, lane_bits: int) -> float:
    """Across the lanes that share the rows. At each step a lane keeps half of its rows and gives the rest away."""
    for step in unrolled(5):
        half = len(sums) >> (step + 1)
        for i in unrolled(len(sums) // 2):
            if i < half:
                upper = lane_index() & half
                kept, given = select(upper, sums[i + half], sums[i]), select(upper, sums[i], sums[i + half])
                sums[i] = kept + from_lane_xor(given, half)
        if half == 0 and step < lane_bits:
            sums[0] += from_lane_xor(sums[0], 1 << step)
    return sums[0]


@device
def _update_row(
    kernel: Decode, state: Matrix, raw: Floats, B: Floats, C: Floats, row: int, column: int, decay: float, weight: float
) -> float:
    """Returns this thread's share of S C, from the state before it is rounded."""
    if not state.holds(row, column):
        return 0.0
    if not kernel.vectors:
        value = fma(decode(bits_of(raw[4 * row]), state.dtype), decay, weight * B[0])
        store_element(state.at(row, column), state.dtype, True, value)
        return value * C[0]
    quad, share = words(QUAD), 0.0
    for i in unrolled(len(quad)):
        if kernel.state.code == F32.code:
            value = fma(raw[4 * row + i], decay, weight * B[i])
            quad[i], share = bits_of(value), fma(value, C[i], share)
        else:
            low, high = unpack(kernel.state, bits_of(raw[4 * row + i]))
            low, high = fma(low, decay, weight * B[2 * i]), fma(high, decay, weight * B[2 * i + 1])
            quad[i], share = pack(kernel.state, low, high), fma(low, C[2 * i], fma(high, C[2 * i + 1], share))
    set_global_quad(state.at(row, column), quad_of(quad, 0))
    return share
