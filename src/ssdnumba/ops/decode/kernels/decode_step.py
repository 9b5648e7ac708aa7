"""One token. The time is that of moving the state in and out, so a thread asks for its part first."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import BF16, F16, F32, Count, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import bits_of, exp2, float_from_bits, pack
from ssdnumba.dsl.ptx.memory import (
    global_float_if,
    global_float_quad_if,
    global_word_from_l2,
    prefetch,
    set_global_quad,
)
from ssdnumba.dsl.ptx.registers import Floats, floats, words
from ssdnumba.dsl.ptx.threads import let_next_kernel_start, wait_for_earlier_kernels
from ssdnumba.dsl.tiles.activations import LOG2E, activate_dt, silu
from ssdnumba.dsl.tiles.elements import load_bits, load_element, load_or_zero, store_element, to_float, unpack
from ssdnumba.dsl.tiles.fragments import clear
from ssdnumba.dsl.tiles.quads import QUAD, quad_of, set_quad
from ssdnumba.dsl.tiles.sequences import NO_ROW, pool_row
from ssdnumba.dsl.tiles.sizes import WARP
from ssdnumba.dsl.tiles.tensor import Matrix, Tensor
from ssdnumba.ops.decode.kernels.config import Decode, DecodeArguments

ROWS, ROW_WORDS = Count(Decode.rows), Count(4 * Decode.rows)


def decode_step(kernel: Decode, args: DecodeArguments) -> None:
    warp, lanes = cuda.blockIdx.x * (kernel.threads // WARP) + cuda.threadIdx.x // WARP, 1 << args.lane_bits
    rest, part = warp // args.warps_per_head, warp % args.warps_per_head
    batch, head, place = rest // args.nheads, rest % args.nheads, cuda.laneid & (lanes - 1)
    first, group = ((part * WARP + cuda.laneid) >> args.lane_bits) * kernel.rows, head // args.heads_per_group
    mine, width, dt_params = (
        cuda.laneid % kernel.rows,
        kernel.width.count,
        args.dt_params,
    )  # a lane has one row's scalars
    if kernel.starts_early:
        let_next_kernel_start()
        if warp < args.warps:
            early = _rows_of_thread(kernel, args, _likely_row(args, batch), head, first)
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
        _fetch_bc(B, args, args.B, batch, group, column)
        _fetch_bc(C, args, args.C, batch, group, column)
        raw_dt = load_element(dt_params.dt.at(batch, head, channel, 0), dt_params.dt.dtype, is_real)
        x = load_element(args.x.at(batch, head, channel, 0), args.x.dtype, is_real)
        z = load_element(args.z.at(batch, head, channel, 0), args.z.dtype, is_real & args.z.present())
        A, skip = load_or_zero(dt_params.A, head, channel, is_real), load_or_zero(args.D, head, channel, is_real)
        dt = activate_dt(dt_params, raw_dt + load_or_zero(dt_params.bias, head, channel, is_real))
        decay = exp2(dt * A * LOG2E)
        if args.bc_in_pairs:
            _unpack_bc(B, args.B.dtype)
            _unpack_bc(C, args.C.dtype)
        for i in unrolled(len(sums)):
            owner = cuda.laneid - mine + i
            factor = cuda.shfl_sync(ALL_LANES, decay if kernel.vectors else dt, owner)
            if not kernel.vectors:
                rate = load_element(
                    dt_params.A.at(head, first + i, column, 0), dt_params.A.dtype, state.holds(i, column)
                )
                factor = exp2(factor * rate * LOG2E)
            sums[i] += _update_row(
                kernel, state, raw, B, C, i, column, factor, cuda.shfl_sync(ALL_LANES, dt * x, owner)
            )

    y = cuda.fma(skip, x, _sum_of_own_row(sums, args.lane_bits)) * (silu(z) if args.z.present() else 1.0)
    wanted = is_real & (place < kernel.rows)
    store_element(args.y.at(batch, head, channel, 0), args.y.dtype, wanted, 0.0 if row == NO_ROW else y)


@device
def _likely_row(args: DecodeArguments, batch: int) -> int:
    """The kernel before may still write the indices. A wrong guess only wastes a prefetch."""
    row = global_word_from_l2(args.indices.at(batch, 0, 0, 0)) if args.indices.present() else batch
    return row if 0 <= row < args.pool else NO_ROW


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
def _fetch_bc(values: Floats, args: DecodeArguments, bc: Tensor, batch: int, group: int, column: int) -> None:
    """Pairs arrive as bits, for `_unpack_bc`."""
    address, wanted = bc.at(batch, group, column, 0), column < args.dstate
    clear(values)
    if args.bc_in_pairs:
        for pair in unrolled(len(values) // 2):
            values[2 * pair] = global_float_if(wanted, address + 4 * pair)
    else:
        for e in unrolled(len(values)):
            values[e] = load_element(address + e * bc.strides[2], bc.dtype, wanted)


@device
def _unpack_bc(values: Floats, dtype: int) -> None:
    for pair in unrolled(len(values) // 2):
        bits = bits_of(values[2 * pair])
        values[2 * pair], values[2 * pair + 1] = unpack(BF16, bits) if dtype == BF16.code else unpack(F16, bits)


@device
def _sum_of_own_row(sums: Floats, lane_bits: int) -> float:
    """Across the lanes that share the rows. At each step a lane keeps half of its rows and gives the rest away."""
    for k in unrolled(5):
        half = len(sums) >> (k + 1)
        for i in unrolled(len(sums) // 2):
            if i < half:
                upper = cuda.laneid & half
                kept, given = cuda.selp(upper, sums[i + half], sums[i]), cuda.selp(upper, sums[i], sums[i + half])
                sums[i] = kept + cuda.shfl_xor_sync(ALL_LANES, given, half)
        if half == 0 and k < lane_bits:
            sums[0] += cuda.shfl_xor_sync(ALL_LANES, sums[0], 1 << k)
    return sums[0]


@device
def _update_row(
    kernel: Decode, state: Matrix, raw: Floats, B: Floats, C: Floats, row: int, column: int, decay: float, weight: float
) -> float:
    """Returns this thread's share of S C, from the state before it is rounded."""
    if not state.holds(row, column):
        return 0.0
    if not kernel.vectors:
        value = cuda.fma(to_float(bits_of(raw[4 * row]), state.dtype), decay, weight * B[0])
        store_element(state.at(row, column), state.dtype, wanted=True, value=value)
        return value * C[0]
    quad, share = words(QUAD), 0.0
    for i in unrolled(len(quad)):
        if kernel.state.code == F32.code:
            value = cuda.fma(raw[4 * row + i], decay, weight * B[i])
            quad[i], share = bits_of(value), cuda.fma(value, C[i], share)
        else:
            low, high = unpack(kernel.state, bits_of(raw[4 * row + i]))
            low, high = cuda.fma(low, decay, weight * B[2 * i]), cuda.fma(high, decay, weight * B[2 * i + 1])
            quad[i], share = pack(kernel.state, low, high), cuda.fma(low, C[2 * i], cuda.fma(high, C[2 * i + 1], share))
    set_global_quad(state.at(row, column), quad_of(quad, 0))
    return share
