"""What links the slices of a sequence that lie on different GPUs: each one's total decay, and their joined state."""

from ssdnumba.kernels.variants import JoinSlices, JoinSlicesArguments, SumLogDecays, SumLogDecaysArguments
from ssdnumba.ptx.arithmetic import exp2, fma, select
from ssdnumba.ptx.memory import global_float_if, set_global_float, set_shared_float, shared_float, shared_memory
from ssdnumba.ptx.registers import floats
from ssdnumba.ptx.threads import block_index, lane_index, sync_block, thread_index
from ssdnumba.runtime.language import Count, unrolled
from ssdnumba.tiles.activations import LOG2E, step_size
from ssdnumba.tiles.decay import head_steps
from ssdnumba.tiles.elements import load_element
from ssdnumba.tiles.sizes import WARP, ceil_div

VALUES = Count(JoinSlices.block_values // JoinSlices.threads)
SLICES_IN_FLIGHT = 4


def sum_log_decays(kernel: SumLogDecays, args: SumLogDecaysArguments) -> None:
    steps, warps, head_blocks = args.steps, kernel.threads // WARP, ceil_div(args.nheads, WARP)
    rest, head = block_index() // head_blocks, block_index() % head_blocks * WARP + lane_index()
    run, batch = rest // args.batch, rest % args.batch
    constants, total = head_steps(steps, batch, min(head, args.nheads - 1)), 0.0
    for i in unrolled(kernel.tokens // warps):
        token = run * kernel.tokens + i * warps + thread_index() // WARP
        is_real = (token < args.seqlen) & (head < args.nheads)
        raw = load_element(steps.dt.at(batch, token, head, 0), steps.dt.dtype, is_real)
        total += select(is_real, step_size(steps, raw + constants.bias), 0.0)
    mine = shared_memory() + 4 * thread_index()
    set_shared_float(mine, total)
    sync_block()
    if thread_index() < WARP and head < args.nheads:
        for other in range(1, warps):
            total += shared_float(mine + 4 * WARP * other)
        set_global_float(args.sums.at(run, batch, head, 0), total * constants.A)


def join_slices(kernel: JoinSlices, args: JoinSlicesArguments) -> None:
    """state = state exp(log) + added, for each slice in turn."""
    blocks, state = ceil_div(args.values, kernel.block_values), floats(VALUES)
    chain, first = block_index() // blocks, block_index() % blocks * kernel.block_values + thread_index()
    for i in unrolled(len(state)):
        value = first + i * kernel.threads
        state[i] = global_float_if(args.start.present() & (value < args.values), args.start.at(chain, value, 0, 0))
    for base in range(0, args.slices, SLICES_IN_FLIGHT):
        for step in unrolled(SLICES_IN_FLIGHT):
            is_real = base + step < args.slices
            decay = exp2(global_float_if(is_real, args.logs.at(base + step, chain, 0, 0)) * LOG2E)
            for i in unrolled(len(state)):
                value = first + i * kernel.threads
                added = global_float_if(is_real & (value < args.values), args.added.at(base + step, chain, value, 0))
                state[i] = fma(state[i], decay, added)
    for i in unrolled(len(state)):
        if first + i * kernel.threads < args.values:
            set_global_float(args.joined.at(chain, first + i * kernel.threads, 0, 0), state[i])
