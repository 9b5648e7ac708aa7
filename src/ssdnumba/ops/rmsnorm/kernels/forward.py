"""y = u / sqrt(mean(u^2) + eps) weight + bias, where the gate is a factor of u = x or else of y.

With a residual there is no gate, and u is the total, x + residual.

A block takes one row of one group: many short blocks keep memory busier than a loop with prefetches does.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import unrolled
from ssdnumba.dsl.ptx.arithmetic import rsqrt
from ssdnumba.dsl.ptx.memory import prefetch
from ssdnumba.dsl.ptx.registers import floats
from ssdnumba.dsl.ptx.threads import let_next_kernel_start, wait_for_earlier_kernels
from ssdnumba.dsl.tiles.activations import silu
from ssdnumba.dsl.tiles.block_sums import share_with_block, sum_over_block
from ssdnumba.ops.rmsnorm.kernels.config import (
    GATE_FIRST,
    NO_GATE,
    NORM_FIRST,
    RESIDUAL,
    ForwardArguments,
    NormForward,
)
from ssdnumba.ops.rmsnorm.kernels.groups import (
    fetch_part,
    fetched,
    is_live,
    load_parameter,
    own_part_last,
    parts_of,
    store_part,
    task_of_block,
)


def rmsnorm_forward(kernel: NormForward, args: ForwardArguments) -> None:
    inputs, task, count = args.inputs, task_of_block(kernel, args.inputs), kernel.vector.count
    raw_x, raw_z, y = floats(kernel.words), floats(kernel.words), floats(kernel.vector.values)
    weight, bias, u, gate = floats(kernel.values), floats(kernel.values), floats(kernel.values), floats(kernel.values)
    share = 1.0 / inputs.group_size
    if kernel.starts_early:
        if kernel.gate == RESIDUAL and cuda.blockIdx.x == 0:  # in a model, the weight has left L2 by the next token
            for channel in range(16 * cuda.threadIdx.x, inputs.group_size, 16 * cuda.blockDim.x):
                prefetch(inputs.weight.at(channel, 0, 0, 0))
        wait_for_earlier_kernels()
        let_next_kernel_start()  # only now, or blocks that wait pile up unevenly on the SMs
    live, squares = is_live(inputs, task, 0), 0.0
    for turn in range(parts_of(kernel, inputs)):
        part = own_part_last(kernel, inputs, task, turn)
        fetch_part(raw_x, kernel, inputs, inputs.x, task, 0, part, live)
        if kernel.gate != NO_GATE:
            fetch_part(raw_z, kernel, inputs, inputs.z, task, 0, part, live)
        load_parameter(weight, kernel, inputs, inputs.weight, task, part)
        if kernel.biased:
            load_parameter(bias, kernel, inputs, inputs.bias, task, part)
        for i in unrolled(len(u)):
            x, z = fetched(raw_x, kernel, inputs.x, i), fetched(raw_z, kernel, inputs.z, i)
            gate[i] = silu(z)
            u[i] = x * gate[i] if kernel.gate == GATE_FIRST else x + z if kernel.gate == RESIDUAL else x
            squares = cuda.fma(u[i], u[i], squares)
    share_with_block(squares, 0)
    if kernel.gate == RESIDUAL:
        for vector in unrolled(kernel.vectors):
            for e in unrolled(count):
                y[e] = u[vector * count + e]
            store_part(args.total, kernel, inputs, task, 0, vector, y)
            store_part(args.rounded_total, kernel, inputs, task, 0, vector, y)
    cuda.syncthreads()
    scale = cuda.selp(live, rsqrt(sum_over_block(0) * share + inputs.eps), 0.0)
    for vector in unrolled(kernel.vectors):
        for e in unrolled(count):
            i = vector * count + e
            y[e] = cuda.fma(u[i] * scale, weight[i], bias[i]) if kernel.biased else u[i] * scale * weight[i]
            if kernel.gate == NORM_FIRST:
                y[e] *= gate[i]
        store_part(args.y, kernel, inputs, task, 0, vector, y)
