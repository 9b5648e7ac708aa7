"""The norm's gradients. With u and g the input and the gradient of the norm itself, and r = 1 / sqrt(mean(u^2) + eps):

du = r (g weight - u r^2 mean(g weight u)),      dweight = sum over rows of g u r
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.arithmetic import rsqrt
from ssdnumba.dsl.ptx.memory import FloatPair, set_global_float
from ssdnumba.dsl.ptx.registers import Floats, floats, pin
from ssdnumba.dsl.tiles.activations import sigmoid, silu_slope
from ssdnumba.dsl.tiles.fragments import clear
from ssdnumba.ops.rmsnorm.kernels.config import (
    GATE_FIRST,
    NO_GATE,
    NORM_FIRST,
    BackwardArguments,
    NormBackward,
    NormInputs,
)
from ssdnumba.ops.rmsnorm.kernels.groups import (
    Task,
    column_of,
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


class Raw(NamedTuple):
    x: Floats
    z: Floats
    dy: Floats


def rmsnorm_backward(kernel: NormBackward, args: BackwardArguments) -> None:
    inputs, task, count = args.inputs, task_of_block(args.inputs), kernel.vector.count
    raw, opening = Raw(floats(kernel.words), floats(kernel.words), floats(kernel.words)), floats(kernel.values)
    weight, bias, dweight, dbias = (
        floats(kernel.values),
        floats(kernel.values),
        floats(kernel.values),
        floats(kernel.values),
    )
    dx, dz, share = floats(kernel.vector.values), floats(kernel.vector.values), 1.0 / inputs.group_size
    _load_weight(weight, kernel, inputs, task)
    if kernel.biased:
        load_parameter(bias, kernel, inputs, inputs.bias, task)
    clear(dweight)
    clear(dbias)
    for index in range(task.first_row, task.stop_row):
        row, squares, products = row_at(inputs, index), 0.0, 0.0
        for turn in range(inputs.parts):
            part = own_part_last(inputs, task, turn)
            fetch_part(raw.x, kernel, inputs, inputs.x, task, row, part)
            fetch_part(raw.dy, kernel, inputs, args.dy, task, row, part)
            if kernel.gate != NO_GATE:
                fetch_part(raw.z, kernel, inputs, inputs.z, task, row, part)
            if inputs.parts > 1:
                _load_weight(weight, kernel, inputs, Task(task.run, 0, 0, task.channel, part))
            for i in unrolled(len(weight)):
                opening[i] = 0.0 if kernel.gate == NO_GATE else sigmoid(fetched(raw.z, kernel, inputs.z, i))
                u, g = _inside_the_gate(kernel, args, raw, opening, i)
                squares, products = cuda.fma(u, u, squares), cuda.fma(g * weight[i], u, products)
        share_with_block(squares, index, 0)
        share_with_block(products, index, 1)
        cuda.syncthreads()
        normalises = inputs.weight.present() & row.is_live
        scale = cuda.selp(normalises, rsqrt(sum_over_block(index, 0) * share + inputs.eps), 1.0)
        pull = cuda.selp(normalises, sum_over_block(index, 1) * share * scale * scale, 0.0)
        pin(raw.x)  # unpacking again costs less than the registers to keep the values
        pin(raw.z)
        pin(raw.dy)
        for vector in unrolled(kernel.vectors):
            for e in unrolled(count):
                i = vector * count + e
                u, g = _inside_the_gate(kernel, args, raw, opening, i)
                z, du = fetched(raw.z, kernel, inputs.z, i), scale * (g * weight[i] - u * pull)
                dweight[i], dbias[i] = cuda.fma(g, u * scale, dweight[i]), dbias[i] + g
                if kernel.gate == GATE_FIRST:
                    dx[e], dz[e] = (
                        du * z * opening[i],
                        du * fetched(raw.x, kernel, inputs.x, i) * silu_slope(z, opening[i]),
                    )
                else:
                    y = u * scale * weight[i] + (bias[i] if kernel.biased else 0.0)
                    dx[e], dz[e] = du, fetched(raw.dy, kernel, args.dy, i) * y * silu_slope(z, opening[i])
            store_part(args.dx, kernel, inputs, task, row, vector, dx)
            if kernel.gate != NO_GATE:
                store_part(args.dz, kernel, inputs, task, row, vector, dz)
    for i in unrolled(len(weight)):
        column = column_of(kernel, task.part, i // count) + i % count
        if column < inputs.group_size:
            set_global_float(args.dweight.at(task.run, task.channel + column, 0, 0), dweight[i])
            if kernel.biased:
                set_global_float(args.dbias.at(task.run, task.channel + column, 0, 0), dbias[i])


@device
def _load_weight(weight: Floats, kernel: NormBackward, inputs: NormInputs, task: Task) -> None:
    load_parameter(weight, kernel, inputs, inputs.weight, task)
    for i in unrolled(len(weight)):
        weight[i] = cuda.selp(inputs.weight.present(), weight[i], 1.0)


@device
def _inside_the_gate(kernel: NormBackward, args: BackwardArguments, raw: Raw, opening: Floats, i: int) -> FloatPair:
    """u and g."""
    x, dy = fetched(raw.x, kernel, args.inputs.x, i), fetched(raw.dy, kernel, args.dy, i)
    gate = fetched(raw.z, kernel, args.inputs.z, i) * opening[i]
    return x * gate if kernel.gate == GATE_FIRST else x, dy * gate if kernel.gate == NORM_FIRST else dy
