"""y = u / sqrt(mean(u^2) + eps) weight + bias, where the gate is a factor of u = x or else of y.

A block takes one row of one group: many short blocks keep memory busier than a loop with prefetches does.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import unrolled
from ssdnumba.dsl.ptx.arithmetic import rsqrt
from ssdnumba.dsl.ptx.registers import floats
from ssdnumba.dsl.ptx.threads import let_next_kernel_start, wait_for_earlier_kernels
from ssdnumba.dsl.tiles.activations import silu
from ssdnumba.ops.rmsnorm.kernels.config import (
    GATE_FIRST,
    NO_GATE,
    NORM_FIRST,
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
    share_with_block,
    store_part,
    sum_over_block,
    task_of_block,
)


def rmsnorm_forward(kernel: NormForward, args: ForwardArguments) -> None:
    inputs, task, count = args.inputs, task_of_block(kernel, args.inputs), kernel.vector.count
    raw_x, raw_z, y = floats(kernel.words), floats(kernel.words), floats(kernel.vector.values)
    weight, bias, u, gate = floats(kernel.values), floats(kernel.values), floats(kernel.values), floats(kernel.values)
    share = 1.0 / inputs.group_size
    if kernel.starts_early:  # in this order, or blocks that wait pile up unevenly on the SMs
        wait_for_earlier_kernels()
        let_next_kernel_start()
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
            gate[i] = 1.0 if kernel.gate == NO_GATE else silu(fetched(raw_z, kernel, inputs.z, i))
            u[i] = fetched(raw_x, kernel, inputs.x, i) * (gate[i] if kernel.gate == GATE_FIRST else 1.0)
            squares = cuda.fma(u[i], u[i], squares)
    share_with_block(squares, 0, 0)
    cuda.syncthreads()
    scale = cuda.selp(live, rsqrt(sum_over_block(0, 0) * share + inputs.eps), 0.0)
    for vector in unrolled(kernel.vectors):
        for e in unrolled(count):
            i = vector * count + e
            y[e] = cuda.fma(u[i] * scale, weight[i], bias[i]) if kernel.biased else u[i] * scale * weight[i]
            if kernel.gate == NORM_FIRST:
                y[e] *= gate[i]
        store_part(args.y, kernel, inputs, task, 0, vector, y)
