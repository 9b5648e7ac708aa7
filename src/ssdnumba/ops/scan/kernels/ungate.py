"""Takes the gradient through y = ungated silu(z)."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Count, unrolled
from ssdnumba.dsl.ptx.registers import floats
from ssdnumba.dsl.tiles.activations import sigmoid, silu_slope
from ssdnumba.dsl.tiles.elements import load_element, store_element
from ssdnumba.dsl.tiles.sequences import offset_of
from ssdnumba.dsl.tiles.sizes import ceil_div
from ssdnumba.ops.scan.kernels.config import Ungate, UngateArguments

VALUES = Count(Ungate.block_values // Ungate.threads)


def ungate(kernel: Ungate, args: UngateArguments) -> None:
    sequences, blocks = args.sequences, ceil_div(args.row_values, kernel.block_values)
    row, first = cuda.blockIdx.x // blocks, cuda.blockIdx.x % blocks * kernel.block_values + cuda.threadIdx.x
    batch, token = row // sequences.tokens, row % sequences.tokens
    is_real = not sequences.packed() or token < offset_of(sequences, sequences.total)
    dy, z, ungated = floats(VALUES), floats(VALUES), floats(VALUES)
    for i in unrolled(VALUES.count):
        index = first + i * kernel.threads
        head, channel, wanted = index // args.headdim, index % args.headdim, is_real and index < args.row_values
        dy[i] = load_element(args.dy.at(batch, token, head, channel), args.dy.dtype, wanted)
        z[i] = load_element(args.z.at(batch, token, head, channel), args.z.dtype, wanted)
        ungated[i] = load_element(args.g.at(batch, token, head, channel), args.g.dtype, wanted)
    for i in unrolled(VALUES.count):
        index, open_ = first + i * kernel.threads, sigmoid(z[i])
        head, channel, wanted = index // args.headdim, index % args.headdim, index < args.row_values
        slope = silu_slope(z[i], open_)
        store_element(args.g.at(batch, token, head, channel), args.g.dtype, wanted, dy[i] * z[i] * open_)
        store_element(args.dz.at(batch, token, head, channel), args.dz.dtype, wanted, dy[i] * slope * ungated[i])
