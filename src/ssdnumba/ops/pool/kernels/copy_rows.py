"""Copies rows of states between tensors of any strides and dtypes. A source that is padding gives zeros."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Pointer, device, unrolled
from ssdnumba.dsl.ptx.registers import words
from ssdnumba.dsl.tiles.elements import load_bits, store_element, to_float
from ssdnumba.dsl.tiles.sequences import NO_ROW, pool_row
from ssdnumba.dsl.tiles.tensor import Tensor
from ssdnumba.ops.pool.kernels.config import CopyRows, CopyRowsArguments


def copy_rows(kernel: CopyRows, args: CopyRowsArguments) -> None:
    source, target, bits = args.source.tensor, args.target.tensor, words(kernel.values)
    entry, part = cuda.blockIdx.x // args.blocks_each, cuda.blockIdx.x % args.blocks_each
    from_row = pool_row(args.source.indices, entry, args.source.pool)
    row = pool_row(args.target.indices, entry, args.target.pool)
    if row == NO_ROW or (args.only_where.present() and pool_row(args.only_where, entry, args.target.pool) == NO_ROW):
        return
    first = part * kernel.threads * len(bits) + cuda.threadIdx.x
    for i in unrolled(len(bits)):
        index = first + i * kernel.threads
        bits[i] = load_bits(
            _at(args, source, from_row, index), source.dtype, (from_row != NO_ROW) & (index < args.size)
        )
    for i in unrolled(len(bits)):
        index = first + i * kernel.threads
        store_element(_at(args, target, row, index), target.dtype, index < args.size, to_float(bits[i], source.dtype))


@device
def _at(args: CopyRowsArguments, tensor: Tensor, row: int, index: int) -> Pointer:
    middle, last = args.last_axes
    return tensor.at(row, index // last // middle, index // last % middle, index % last)
