"""What links the segments of a sequence that lie on different GPUs: each one's total decay, and their joined state."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Count, unrolled
from ssdnumba.dsl.ptx.arithmetic import exp2
from ssdnumba.dsl.ptx.memory import global_float_if, set_global_float, set_shared_float, shared_float, shared_memory
from ssdnumba.dsl.ptx.registers import floats
from ssdnumba.dsl.tiles.activations import LOG2E, activate_dt
from ssdnumba.dsl.tiles.elements import load_element
from ssdnumba.dsl.tiles.sizes import WARP, ceil_div
from ssdnumba.ops.scan.kernels.config import JoinSegments, JoinSegmentsArguments, SumLogDecays, SumLogDecaysArguments
from ssdnumba.ops.scan.kernels.decay import head_params

VALUES = Count(JoinSegments.block_values // JoinSegments.threads)
SEGMENTS_IN_FLIGHT = 4


def sum_log_decays(kernel: SumLogDecays, args: SumLogDecaysArguments) -> None:
    dt_params, warps, head_blocks = args.dt_params, kernel.threads // WARP, ceil_div(args.nheads, WARP)
    rest, head = cuda.blockIdx.x // head_blocks, cuda.blockIdx.x % head_blocks * WARP + cuda.laneid
    run, batch = rest // args.batch, rest % args.batch
    constants, given, total = head_params(dt_params, batch, min(head, args.nheads - 1)), dt_params.log_decay, 0.0
    for i in unrolled(kernel.tokens // warps):
        token = run * kernel.tokens + i * warps + cuda.threadIdx.x // WARP
        is_real = (token < args.seqlen) & (head < args.nheads)
        raw = load_element(dt_params.dt.at(batch, token, head, 0), dt_params.dt.dtype, is_real)
        log = load_element(given.at(batch, token, head, 0), given.dtype, is_real & given.present())
        total += cuda.selp(is_real, cuda.fma(activate_dt(dt_params, raw + constants.bias), constants.A, log), 0.0)
    mine = shared_memory() + 4 * cuda.threadIdx.x
    set_shared_float(mine, total)
    cuda.syncthreads()
    if cuda.threadIdx.x < WARP and head < args.nheads:
        for other in range(1, warps):
            total += shared_float(mine + 4 * WARP * other)
        set_global_float(args.sums.at(run, batch, head, 0), total)


def join_segments(kernel: JoinSegments, args: JoinSegmentsArguments) -> None:
    """state = state exp(log) + added, for each segment in turn."""
    blocks, state = ceil_div(args.values, kernel.block_values), floats(VALUES)
    chain, first = cuda.blockIdx.x // blocks, cuda.blockIdx.x % blocks * kernel.block_values + cuda.threadIdx.x
    for i in unrolled(len(state)):
        value = first + i * kernel.threads
        state[i] = global_float_if(args.start.present() & (value < args.values), args.start.at(chain, value, 0, 0))
    for base in range(0, args.segments, SEGMENTS_IN_FLIGHT):
        for k in unrolled(SEGMENTS_IN_FLIGHT):
            is_real = base + k < args.segments
            decay = exp2(global_float_if(is_real, args.logs.at(base + k, chain, 0, 0)) * LOG2E)
            for i in unrolled(len(state)):
                value = first + i * kernel.threads
                added = global_float_if(is_real & (value < args.values), args.added.at(base + k, chain, value, 0))
                state[i] = cuda.fma(state[i], decay, added)
    for i in unrolled(len(state)):
        if first + i * kernel.threads < args.values:
            set_global_float(args.joined.at(chain, first + i * kernel.threads, 0, 0), state[i])
