"""One token. The time is that of moving the state in and out, so a thread asks for its part first."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import BF16, F16, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import bits_of, exp2
from ssdnumba.dsl.ptx.memory import (
    global_float_if,
)
from ssdnumba.dsl.ptx.registers import Floats, floats
from ssdnumba.dsl.ptx.threads import let_next_kernel_start, wait_for_earlier_kernels
from ssdnumba.dsl.tiles.activations import LOG2E, activate_dt, silu
from ssdnumba.dsl.tiles.elements import load_element, load_or_zero, store_element, unpack
from ssdnumba.dsl.tiles.fragments import clear
from ssdnumba.dsl.tiles.sequences import NO_ROW, pool_row
from ssdnumba.dsl.tiles.sizes import WARP
from ssdnumba.dsl.tiles.tensor import Tensor
from ssdnumba.dsl.tiles.warp_sums import sum_of_own_row
from ssdnumba.ops.decode.kernels.config import Decode, DecodeArguments, States
from ssdnumba.ops.decode.kernels.rows import (
    ROW_WORDS,
    ROWS,
    fetch_rows,
    prefetch_rows,
    rows_of_thread,
    update_row,
)


def decode_step(kernel: Decode, args: DecodeArguments) -> None:
    warp, lanes = cuda.blockIdx.x * (kernel.threads // WARP) + cuda.threadIdx.x // WARP, 1 << args.lane_bits
    rest, part = warp // args.warps_per_head, warp % args.warps_per_head
    batch, head, place = rest // args.nheads, rest % args.nheads, cuda.laneid & (lanes - 1)
    first, group = ((part * WARP + cuda.laneid) >> args.lane_bits) * kernel.rows, head // args.heads_per_group
    mine, width = cuda.laneid % kernel.rows, kernel.width.count
    states, dt_params = States(args.state, args.indices, args.pool, args.headdim, args.dstate), args.dt_params
    if kernel.starts_early:
        let_next_kernel_start()
        if warp < args.warps:
            prefetch_rows(kernel, states, batch, head, first, place)
        wait_for_earlier_kernels()
    if warp >= args.warps:
        return
    row = pool_row(states.indices, batch, states.pool)
    state = rows_of_thread(kernel, states, row, head, first)
    raw, sums = floats(ROW_WORDS), floats(ROWS)
    B, C = floats(kernel.width), floats(kernel.width)
    channel, is_real = first + mine, first + mine < states.headdim

    clear(sums)
    x, z, skip = 0.0, 0.0, 0.0
    for start in range(0, states.dstate, lanes * width):  # usually once. All loads come before the first use of one
        column = start + place * width
        fetch_rows(raw, kernel, state, column)
        _fetch_bc(B, args, args.B, batch, group, column)
        _fetch_bc(C, args, args.C, batch, group, column)
        raw_dt = load_element(dt_params.dt.at(batch, head, channel, 0), dt_params.dt.dtype, is_real)
        given, log = dt_params.log_decay, -0.0  # adding that changes no number, so the compiler leaves it out
        if kernel.has_log_decay:
            log = load_element(given.at(batch, head, channel, 0), given.dtype, is_real)
        x = load_element(args.x.at(batch, head, channel, 0), args.x.dtype, is_real)
        z = load_element(args.z.at(batch, head, channel, 0), args.z.dtype, is_real & args.z.present())
        A, skip = load_or_zero(dt_params.A, head, channel, is_real), load_or_zero(args.D, head, channel, is_real)
        dt = activate_dt(dt_params, raw_dt + load_or_zero(dt_params.bias, head, channel, is_real))
        decay = exp2(cuda.fma(dt, A, log) * LOG2E)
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
                added = cuda.shfl_sync(ALL_LANES, log, owner) if kernel.has_log_decay else log
                factor = exp2(cuda.fma(factor, rate, added) * LOG2E)
            sums[i] += update_row(kernel, state, raw, B, C, i, column, factor, cuda.shfl_sync(ALL_LANES, dt * x, owner))

    y = cuda.fma(skip, x, sum_of_own_row(sums, args.lane_bits)) * (silu(z) if args.z.present() else 1.0)
    wanted = is_real & (place < kernel.rows)
    store_element(args.y.at(batch, head, channel, 0), args.y.dtype, wanted, 0.0 if row == NO_ROW else y)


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
