"""Adds up the rows of float32 matrices in a fixed order, where atomics would add them in any."""

from ssdnumba.kernels.variants import AddRows, AddRowsArguments
from ssdnumba.ptx.memory import global_float, set_shared_float, shared_float, shared_memory
from ssdnumba.ptx.threads import block_index, sync_block, thread_index
from ssdnumba.runtime.language import widen
from ssdnumba.tiles.elements import store_element


def add_rows(kernel: AddRows, args: AddRowsArguments) -> None:
    which, block = block_index() // args.blocks_each, block_index() % args.blocks_each
    width = kernel.threads // args.ways
    source, target, columns = args.sums[0] if which == 0 else args.sums[1] if which == 1 else args.sums[2]
    way, column = thread_index() // width, block * width + thread_index() % width
    total = 0.0
    for row in range(way, args.rows if column < columns else 0, args.ways):
        total += global_float(source + 4 * (widen(row) * columns + column))
    mine = shared_memory() + 4 * thread_index()
    set_shared_float(mine, total)
    sync_block()
    if way == 0:
        for other in range(1, args.ways):
            total += shared_float(mine + 4 * other * width)
        store_element(target.at(column, 0, 0, 0), target.dtype, column < columns, total)
