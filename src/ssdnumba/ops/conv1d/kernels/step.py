"""One token of the convolution. A thread takes one channel, and starts all its loads before it uses one."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.ptx.memory import set_global_float
from ssdnumba.dsl.ptx.registers import floats
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.elements import store_element
from ssdnumba.dsl.tiles.sequences import NO_ROW, pool_row
from ssdnumba.dsl.tiles.sizes import ceil_div
from ssdnumba.dsl.tiles.tensor import Convolution
from ssdnumba.dsl.tiles.windows import Channel, convolved, fetch_taps, fetch_window, push_window
from ssdnumba.ops.conv1d.kernels.config import ConvStep, StepArguments


def conv1d_step(kernel: ConvStep, args: StepArguments) -> None:
    join_earlier_kernels(kernel)
    blocks = ceil_div(args.channels, kernel.threads)
    batch, index = cuda.blockIdx.x // blocks, cuda.blockIdx.x % blocks * kernel.threads + cuda.threadIdx.x
    if index >= args.channels:
        return
    convolution = Convolution(args.state, args.x, args.weight, args.bias, args.silu, args.length)
    window, taps = floats(kernel.taps), floats(kernel.taps)
    bias = fetch_taps(taps, convolution, index, wanted=True)  # before the row is known
    row = pool_row(args.indices, batch, args.pool)
    channel = Channel(batch, row, index, row != NO_ROW)
    fetch_window(window, convolution, channel)
    push_window(window, convolution, channel)
    y = cuda.selp(channel.is_real, convolved(window, taps, bias, args.silu), 0.0)
    store_element(args.y.at(batch, index, 0, 0), args.y.dtype, wanted=True, value=y)
    if args.live.present() and index == 0:
        set_global_float(args.live.at(batch, 0, 0, 0), 1.0 if channel.is_real else 0.0)
