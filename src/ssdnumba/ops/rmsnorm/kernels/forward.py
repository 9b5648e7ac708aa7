"""y = u / sqrt(mean(u^2) + eps) weight + bias, where the gate is a factor of u = x or else of y."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import unrolled
from ssdnumba.dsl.ptx.arithmetic import rsqrt
from ssdnumba.dsl.ptx.registers import floats
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.activations import silu
from ssdnumba.ops.rmsnorm.kernels.config import GATE_FIRST, NO_GATE, NORM_FIRST, ForwardArguments, NormForward
from ssdnumba.ops.rmsnorm.kernels.groups import (
    fetch_part,
    fetched,
    load_parameter,
    own_part_last,
    row_at,
    share_with_block,
    store_part,
    sum_over_block,
    task_of_block,
)


def rmsnorm_forward(kernel: NormForward, args: ForwardArguments) -> None:
    join_earlier_kernels(kernel)
    inputs, task, count = args.inputs, task_of_block(args.inputs), kernel.vector.count
    raw_x, raw_z, y = floats(kernel.words), floats(kernel.words), floats(kernel.vector.values)
    weight, bias, u = floats(kernel.values), floats(kernel.values), floats(kernel.values)
    share = 1.0 / inputs.group_size
    load_parameter(weight, kernel, inputs, inputs.weight, task)
    if kernel.biased:
        load_parameter(bias, kernel, inputs, inputs.bias, task)
    for index in range(task.first_row, task.stop_row):
        row, squares = row_at(inputs, index), 0.0
        for turn in range(inputs.parts):
            part = own_part_last(inputs, task, turn)
            fetch_part(raw_x, kernel, inputs, inputs.x, task, row, part)
            if kernel.gate != NO_GATE:
                fetch_part(raw_z, kernel, inputs, inputs.z, task, row, part)
            for i in unrolled(len(u)):
                u[i] = fetched(raw_x, kernel, inputs.x, i)
                if kernel.gate == GATE_FIRST:
                    u[i] *= silu(fetched(raw_z, kernel, inputs.z, i))
                squares = cuda.fma(u[i], u[i], squares)
        share_with_block(squares, index, 0)
        cuda.syncthreads()
        scale = cuda.selp(row.is_live, rsqrt(sum_over_block(index, 0) * share + inputs.eps), 0.0)
        for vector in unrolled(kernel.vectors):
            for e in unrolled(count):
                i = vector * count + e
                y[e] = cuda.fma(u[i] * scale, weight[i], bias[i]) if kernel.biased else u[i] * scale * weight[i]
                if kernel.gate == NORM_FIRST:
                    y[e] *= silu(fetched(raw_z, kernel, inputs.z, i))
            store_part(args.y, kernel, inputs, task, row, vector, y)
