"""The gradients of B and C on Hopper. A block takes one interval while its group's head tiles stream past.

With i a token, j an earlier one or the same, and G = C B^T:

    dC_i = sum over head tiles of 2**s_i (g_i S)                  +  sum over j of W_ij B_j
    dB_j = sum over head tiles of dt_j 2**(s_last - s_j) (x_j E)  +  sum over i of W_ij C_i
    W_ij = sum over head tiles of V_ij dt_j,      V_ij = (g_i . x_j) 2**(s_i - s_j)

The sums over head tiles stay in registers, so each gradient is written once and in a fixed order. They fill
two thirds of the register file, so the products come half a tile at a time.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.ptx.barriers import fence_for_async_readers
from ssdnumba.dsl.ptx.threads import claim_registers, join_earlier_kernels, release_registers, uniform
from ssdnumba.dsl.ptx.tma import declare_tensor_maps, prefetch_tensor_map
from ssdnumba.dsl.tiles.sizes import WARP
from ssdnumba.ops.scan.kernels.hopper.grad_bc_buffers import set_up_pipelines
from ssdnumba.ops.scan.kernels.hopper.grad_bc_config import GradBC, GradBCArguments
from ssdnumba.ops.scan.kernels.hopper.grad_bc_consumers import sum_gradients, sum_pairs_within
from ssdnumba.ops.scan.kernels.hopper.grad_bc_producers import load_interval, store_sums, sum_interval_decays
from ssdnumba.ops.scan.kernels.intervals import task_at


def grad_bc(kernel: GradBC, args: GradBCArguments) -> None:
    declare_tensor_maps()
    if cuda.threadIdx.x == WARP:
        C, B = args.C_maps, args.B_maps
        for tensor_map in (C.bc, B.bc, B.values, B.states, C.values, C.states):
            prefetch_tensor_map(tensor_map)
    join_earlier_kernels(kernel)
    task, warp = task_at(args.job, cuda.blockIdx.x), uniform(cuda.threadIdx.x // WARP)
    if task.interval.tokens == 0:
        return
    if cuda.threadIdx.x == 0:
        set_up_pipelines(kernel)
        fence_for_async_readers()
    cuda.syncthreads()
    if warp < 4:
        release_registers(kernel.producer_registers)
        if warp == 0:
            load_interval(kernel, args, task)
        elif warp == 1:
            store_sums(kernel, args.job, task)
        else:
            sum_interval_decays(kernel, args.job, task, warp - 2)
    elif warp >= 12:  # it sets the pace, and measures 2% faster in last place
        release_registers(kernel.pair_registers)
        sum_pairs_within(kernel, args.job, task, warp - 12)
    else:
        claim_registers(kernel.gradient_registers)
        sum_gradients(kernel, args.job, task, warp // 4 - 1, warp % 4)
