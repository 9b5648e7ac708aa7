"""The norm's gradients. With u and g the input and the gradient of the norm itself, and r = 1 / sqrt(mean(u^2) + eps):

du = r (g weight - u r^2 mean(g weight u)),      dweight = sum over rows of g u r

With a residual, x is the total and z its gradient, which joins du. That sum is the gradient of both terms.
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.arithmetic import rsqrt
from ssdnumba.dsl.ptx.memory import FloatPair, set_global_float
from ssdnumba.dsl.ptx.registers import Floats, floats, pin
from ssdnumba.dsl.tiles.activations import sigmoid, silu_slope
from ssdnumba.dsl.tiles.block_sums import share_with_block, sum_over_block
from ssdnumba.dsl.tiles.fragments import clear
from ssdnumba.dsl.tiles.tensor import Tensor
from ssdnumba.ops.rmsnorm.kernels.config import (
    GATE_FIRST,
    NO_GATE,
    NORM_FIRST,
    RESIDUAL,
    BackwardArguments,
    NormBackward,
    NormInputs,
)
from ssdnumba.ops.rmsnorm.kernels.groups import (
    Task,
    column_of,
    fetch_part,
    fetched,
    is_live,
    load_parameter,
    own_part_last,
    store_part,
    task_of_block,
)


class Raw(NamedTuple):
    x: Floats
    z: Floats
    dy: Floats


def rmsnorm_backward(kernel: NormBackward, args: BackwardArguments) -> None:
    inputs, task, count = args.inputs, task_of_block(kernel, args.inputs), kernel.vector.count
    raw = Raw(floats(kernel.words), floats(kernel.words), floats(kernel.words))
    weight, bias, dweight, dbias = (
        floats(kernel.values),
        floats(kernel.values),
        floats(kernel.values),
        floats(kernel.values),
    )
    dx, dz, share = floats(kernel.vector.values), floats(kernel.vector.values), 1.0 / inputs.group_size
    _load_weight(weight, kernel, inputs, task, task.part)
    if kernel.biased:
        load_parameter(bias, kernel, inputs, inputs.bias, task, task.part)
    clear(dweight)
    clear(dbias)
    for row in range(task.rows):
        live, squares, products = is_live(inputs, task, row), 0.0, 0.0
        for turn in range(inputs.parts):  # as a loop even for one part, or ptxas keeps its values and spills
            part = own_part_last(kernel, inputs, task, turn)
            fetch_part(raw.x, kernel, inputs, inputs.x, task, row, part, live)
            fetch_part(raw.dy, kernel, inputs, args.dy, task, row, part, live)
            if kernel.gate != NO_GATE:
                fetch_part(raw.z, kernel, inputs, inputs.z, task, row, part, live)
            if kernel.split and inputs.parts > 1:
                _load_weight(weight, kernel, inputs, task, part)
            for i in unrolled(len(weight)):
                u, g = _inside_the_gate(kernel, args, raw, i)
                squares, products = cuda.fma(u, u, squares), cuda.fma(g * weight[i], u, products)
        slot = 2 * (row & 1)  # rows take turns, so that one meeting for each is enough
        share_with_block(squares, slot)
        share_with_block(products, slot + 1)
        cuda.syncthreads()
        normalises = inputs.weight.present() & live
        scale = cuda.selp(normalises, rsqrt(sum_over_block(slot) * share + inputs.eps), 1.0)
        pull = cuda.selp(normalises, sum_over_block(slot + 1) * share * scale * scale, 0.0)
        pin(raw.x)  # unpacking and gating again cost less than the registers to keep the values
        pin(raw.z)
        pin(raw.dy)
        for vector in unrolled(kernel.vectors):
            for e in unrolled(count):
                i = vector * count + e
                u, g = _inside_the_gate(kernel, args, raw, i)
                z, du = fetched(raw.z, kernel, inputs.z, i), scale * (g * weight[i] - u * pull)
                opening = sigmoid(z)
                dweight[i], dbias[i] = cuda.fma(g, u * scale, dweight[i]), dbias[i] + g
                if kernel.gate == RESIDUAL:
                    dx[e] = dz[e] = du + z
                elif kernel.gate == GATE_FIRST:
                    dx[e], dz[e] = (
                        du * z * opening,
                        du * fetched(raw.x, kernel, inputs.x, i) * silu_slope(z, opening),
                    )
                else:
                    y = cuda.fma(u * scale, weight[i], bias[i]) if kernel.biased else u * scale * weight[i]
                    dx[e], dz[e] = du, y * (fetched(raw.dy, kernel, args.dy, i) * silu_slope(z, opening))
            store_part(args.dx, kernel, inputs, task, row, vector, dx)
            if kernel.gate != NO_GATE:
                store_part(args.dz, kernel, inputs, task, row, vector, dz)
    for vector in unrolled(kernel.vectors):
        column = column_of(kernel, task.part, vector)
        if column < inputs.group_size:
            _store_shares(args.dweight, kernel, task, column, dweight, vector)
            if kernel.biased:
                _store_shares(args.dbias, kernel, task, column, dbias, vector)


@device
def _store_shares(target: Tensor, kernel: NormBackward, task: Task, column: int, shares: Floats, vector: int) -> None:
    address = target.at(task.run, task.channel + column, 0, 0)
    for e in unrolled(kernel.vector.count):
        set_global_float(address + 4 * e, shares[vector * kernel.vector.count + e])


@device
def _load_weight(weight: Floats, kernel: NormBackward, inputs: NormInputs, task: Task, part: int) -> None:
    load_parameter(weight, kernel, inputs, inputs.weight, task, part)
    for i in unrolled(len(weight)):
        weight[i] = cuda.selp(inputs.weight.present(), weight[i], 1.0)


@device
def _inside_the_gate(kernel: NormBackward, args: BackwardArguments, raw: Raw, i: int) -> FloatPair:
    """u and g."""
    x, dy = fetched(raw.x, kernel, args.inputs.x, i), fetched(raw.dy, kernel, args.dy, i)
    z = fetched(raw.z, kernel, args.inputs.z, i)
    gate = z * sigmoid(z)
    return x * gate if kernel.gate == GATE_FIRST else x, dy * gate if kernel.gate == NORM_FIRST else dy
