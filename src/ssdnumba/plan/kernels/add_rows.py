"""Adds up the rows of float32 matrices in a fixed order, where atomics would add them in any."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import widen
from ssdnumba.dsl.ptx.memory import global_float, set_shared_float, shared_float, shared_memory
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.elements import store_element
from ssdnumba.plan.kernels.config import AddRows, AddRowsArguments


def add_rows(kernel: AddRows, args: AddRowsArguments) -> None:
    join_earlier_kernels(kernel)
    which, block = cuda.blockIdx.x // args.blocks_each, cuda.blockIdx.x % args.blocks_each
    width = kernel.threads // args.ways
    source, target, columns = args.sums[0] if which == 0 else args.sums[1] if which == 1 else args.sums[2]
    way, column = cuda.threadIdx.x // width, block * width + cuda.threadIdx.x % width
    total = 0.0
    for row in range(way, args.rows if column < columns else 0, args.ways):
        total += global_float(source + 4 * (widen(row) * columns + column))
    mine = shared_memory() + 4 * cuda.threadIdx.x
    set_shared_float(mine, total)
    cuda.syncthreads()
    if way == 0:
        for other in range(1, args.ways):
            total += shared_float(mine + 4 * other * width)
        store_element(target.at(column, 0, 0, 0), target.dtype, column < columns, total)
