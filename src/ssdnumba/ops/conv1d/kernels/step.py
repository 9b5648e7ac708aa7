"""One token of the convolution. A thread takes one channel, and starts all its loads before it uses one."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import unrolled
from ssdnumba.dsl.ptx.memory import set_global_float
from ssdnumba.dsl.ptx.registers import floats
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.activations import sigmoid
from ssdnumba.dsl.tiles.elements import load_element, load_or_zero, store_element
from ssdnumba.dsl.tiles.sequences import NO_ROW, pool_row
from ssdnumba.dsl.tiles.sizes import ceil_div
from ssdnumba.ops.conv1d.kernels.config import ConvStep, StepArguments


def conv1d_step(kernel: ConvStep, args: StepArguments) -> None:
    join_earlier_kernels(kernel)
    blocks, state, last = ceil_div(args.channels, kernel.threads), args.state, kernel.width - 1
    batch, channel = cuda.blockIdx.x // blocks, cuda.blockIdx.x % blocks * kernel.threads + cuda.threadIdx.x
    if channel >= args.channels:
        return
    weights, inputs = floats(kernel.taps), floats(kernel.taps)
    for tap in unrolled(kernel.width):
        weights[tap] = load_or_zero(args.weight, channel, tap, wanted=True)
    total, inputs[last] = (
        load_or_zero(args.bias, channel, 0, wanted=True),
        load_or_zero(args.x, batch, channel, wanted=True),
    )
    row = pool_row(args.indices, batch, args.pool)
    is_real, oldest, stride = row != NO_ROW, state.at(row, channel, 0, 0), state.strides[2]
    window = oldest + (args.length - last) * stride
    for tap in unrolled(last):
        inputs[tap] = load_element(window + tap * stride, state.dtype, is_real)

    for place in range(args.length - kernel.width):  # a state that is longer than the window and the token
        store_element(
            oldest + place * stride,
            state.dtype,
            is_real,
            load_element(oldest + (place + 1) * stride, state.dtype, is_real),
        )
    for tap in unrolled(kernel.width):
        store_element(
            window + (tap - 1) * stride, state.dtype, is_real & (tap + args.length >= kernel.width), inputs[tap]
        )
        total = cuda.fma(weights[tap], inputs[tap], total)
    y = total * cuda.selp(args.silu, sigmoid(total), 1.0)
    store_element(args.y.at(batch, channel, 0, 0), args.y.dtype, wanted=True, value=cuda.selp(is_real, y, 0.0))
    if args.live.present() and channel == 0:
        set_global_float(args.live.at(batch, 0, 0, 0), 1.0 if is_real else 0.0)
