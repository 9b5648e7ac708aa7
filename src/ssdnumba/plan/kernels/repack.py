"""Copies a tensor to other strides or another dtype. Tiles pass through shared memory, so both sides coalesce."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Count, Pointer, device, unrolled
from ssdnumba.dsl.ptx.memory import set_shared_float, shared_float, shared_memory
from ssdnumba.dsl.ptx.registers import words
from ssdnumba.dsl.tiles.elements import load_bits, store_element, to_float
from ssdnumba.dsl.tiles.sizes import TILE, WARP, ceil_div
from ssdnumba.dsl.tiles.tensor import Matrix
from ssdnumba.plan.kernels.config import REPACK_PITCH, Plane, Repack, RepackArguments

VALUES = Count(TILE * TILE // Repack.threads)
WARP_ROWS = VALUES.count // 2


@device
def _thread_corner(plane: Plane, outer: Pointer, slow_tile: int, fast_tile: int) -> Matrix:
    """The rest of the plane from this thread's first element. Value i is at (i // 2, 32 (i % 2)) in it."""
    slow = slow_tile * TILE + (cuda.threadIdx.x // WARP) * WARP_ROWS
    fast = fast_tile * TILE + cuda.threadIdx.x % WARP
    address = outer + slow * plane.slow_stride + fast * plane.fast_stride
    return Matrix(address, 0, plane.slow_stride, plane.fast_stride, plane.slow_size - slow, plane.fast_size - fast)


@device
def _staged_at(index: int, transposed: bool) -> int:
    slow, fast = (cuda.threadIdx.x // WARP) * WARP_ROWS + index // 2, cuda.threadIdx.x % WARP + WARP * (index % 2)
    return shared_memory() + 4 * (fast * REPACK_PITCH + slow if transposed else slow * REPACK_PITCH + fast)


def repack(kernel: Repack, args: RepackArguments) -> None:
    fast_tiles, slow_tiles = ceil_div(args.source.fast_size, TILE), ceil_div(args.source.slow_size, TILE)
    rest, fast_tile = cuda.blockIdx.x // fast_tiles, cuda.blockIdx.x % fast_tiles
    rest, slow_tile = rest // slow_tiles, rest % slow_tiles
    rest, k = rest // args.outer_sizes[1], rest % args.outer_sizes[1]
    i, j = rest // args.outer_sizes[0], rest % args.outer_sizes[0]

    source, bits = _thread_corner(args.source, args.source.outer.at(i, j, k, 0), slow_tile, fast_tile), words(VALUES)
    for index in unrolled(len(bits)):
        row, column = index // 2, WARP * (index % 2)
        bits[index] = load_bits(source.at(row, column), kernel.source.code, source.holds(row, column))
    for index in unrolled(len(bits)):
        set_shared_float(_staged_at(index, transposed=False), to_float(bits[index], kernel.source.code))
    cuda.syncthreads()

    if args.transposes:
        slow_tile, fast_tile = fast_tile, slow_tile
    target = _thread_corner(args.target, args.target.outer.at(i, j, k, 0), slow_tile, fast_tile)
    for index in unrolled(len(bits)):
        row, column = index // 2, WARP * (index % 2)
        value = shared_float(_staged_at(index, args.transposes != 0))
        store_element(target.at(row, column), kernel.target.code, target.holds(row, column), value)
