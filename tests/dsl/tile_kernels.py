"""Small kernels that exercise `tiles` alone."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Count, Kernel, Pointer, device, unrolled
from ssdnumba.dsl.ptx.barriers import fence_for_async_readers
from ssdnumba.dsl.ptx.memory import (
    global_quad,
    global_word,
    set_global_float,
    set_global_word,
    set_shared_quad,
    set_shared_word,
    shared_memory,
    shared_word,
)
from ssdnumba.dsl.ptx.registers import floats, words
from ssdnumba.dsl.tiles.fragments import clear, fragment_column
from ssdnumba.dsl.tiles.order import Order
from ssdnumba.dsl.tiles.padded import PaddedTile, add_product
from ssdnumba.dsl.tiles.pipeline import Pipeline
from ssdnumba.dsl.tiles.products import finish, start_product, start_shared_product
from ssdnumba.dsl.tiles.sizes import TILE_PAIRS
from ssdnumba.dsl.tiles.swizzled import Tile, load_fragment, swizzled

# The cache's key covers only the package's source.
SOURCE = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
SECOND_OPERAND = 32768


@dataclass(frozen=True)
class Product(Kernel):
    rows: int
    columns: int
    depth: int
    a_order: Order
    b_order: Order
    method: str  # "shared", "registers" or "warp"
    source: str = SOURCE

    shared_bytes = 2 * SECOND_OPERAND

    @property
    def entry(self):
        return f"tests.dsl.tile_kernels:{'warp_product' if self.method == 'warp' else 'warpgroup_product'}"

    @property
    def threads(self):
        return 2 * self.rows

    @property
    def from_registers(self):
        return self.method == "registers"

    @property
    def values(self):
        return Count(self.columns // 2)

    @property
    def pairs(self):
        return Count(self.depth // 4)


class ProductArguments(NamedTuple):
    a: Pointer
    b: Pointer
    product: Pointer


@device
def _stage_swizzled(kernel, target, source, size):
    for vector in range(cuda.threadIdx.x, size // 8, kernel.threads):
        set_shared_quad(target + swizzled(vector // 8, vector % 8), global_quad(source + 16 * vector))


@device
def _stage_padded(kernel, target, source, order, rows, columns):
    lines, line_bytes = (
        (rows, columns * order.element.size) if order.row_major else (columns, rows * order.element.size)
    )
    for offset in range(16 * cuda.threadIdx.x, lines * line_bytes, 16 * kernel.threads):
        set_shared_quad(target + offset + 16 * (offset // line_bytes), global_quad(source + offset))
    return PaddedTile(target, line_bytes + 16, order)


@device
def _store_product(kernel, target, values):
    for i in unrolled(len(values)):
        row = cuda.threadIdx.x // 32 * 16 + cuda.laneid // 4 + 4 * (i & 2)
        set_global_float(target + 4 * (row * kernel.columns + fragment_column() + 8 * (i >> 2) + (i & 1)), values[i])


def warpgroup_product(kernel: Product, args: ProductArguments):
    a, b = Tile(shared_memory(), kernel.a_order), Tile(shared_memory() + SECOND_OPERAND, kernel.b_order)
    _stage_swizzled(kernel, a.address, args.a, kernel.rows * kernel.depth)
    _stage_swizzled(kernel, b.address, args.b, kernel.depth * kernel.columns)
    fence_for_async_readers()
    cuda.syncthreads()
    total, pairs, block = floats(kernel.values), words(kernel.pairs), words(TILE_PAIRS)
    if kernel.from_registers:
        for index in unrolled(kernel.depth // 64):
            load_fragment(block, a.tile(index))
            for i in range(len(block)):
                pairs[index * len(block) + i] = block[i]
        start_product(total, pairs, b, accumulate=False)
    else:
        start_shared_product(total, a, b, kernel.depth, accumulate=False)
    finish(total)
    _store_product(kernel, args.product, total)


def warp_product(kernel: Product, args: ProductArguments):
    a = _stage_padded(kernel, shared_memory(), args.a, kernel.a_order, kernel.rows, kernel.depth)
    b = _stage_padded(kernel, shared_memory() + SECOND_OPERAND, args.b, kernel.b_order, kernel.depth, kernel.columns)
    cuda.syncthreads()
    total = floats(kernel.values)
    clear(total)
    add_product(total, a, b, kernel.depth)
    _store_product(kernel, args.product, total)


@dataclass(frozen=True)
class PipelineTrips(Kernel):
    stages: int
    source: str = SOURCE

    entry = "tests.dsl.tile_kernels:pipeline_trips"
    threads = 160  # two producers, which fill half a stage each, and three consumers
    shared_bytes = 2048


class PipelineArguments(NamedTuple):
    trips: Pointer  # for each block
    correct: Pointer  # for each block and consumer thread: the positions with the right payload


@device
def _dawdle(position):
    """So that each side is sometimes the slow one."""
    for _ in range(((position >> 4) * 7919 + (cuda.threadIdx.x // 32) * 104729) % 23):
        shared_word(shared_memory() + 128)


def pipeline_trips(kernel: PipelineTrips, args: PipelineArguments):
    pipeline, slots, warp = Pipeline(shared_memory(), kernel.stages), shared_memory() + 256, cuda.threadIdx.x // 32
    if cuda.threadIdx.x == 0:
        pipeline.set_up(tma_threads=0, producer_warps=2, consumer_warps=3)
    cuda.syncthreads()
    correct = 0
    for position in range(global_word(args.trips + 4 * cuda.blockIdx.x)):
        if warp < 2:
            stage = slots + 256 * pipeline.acquire(position)
            _dawdle(position)
            set_shared_word(stage + 4 * cuda.threadIdx.x, 64 * position + cuda.threadIdx.x)
            pipeline.commit(position)
        else:
            stage = slots + 256 * pipeline.wait(position) + 4 * cuda.laneid
            _dawdle(position)
            first, second = shared_word(stage), shared_word(stage + 128)
            correct += int(first == 64 * position + cuda.laneid and second == first + 32)
            pipeline.release(position)
    if warp >= 2:
        set_global_word(args.correct + 4 * (96 * cuda.blockIdx.x + cuda.threadIdx.x - 64), correct)
