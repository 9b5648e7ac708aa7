"""Small kernels that exercise `tiles` alone."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ssdnumba.ptx.barriers import fence_for_async_readers
from ssdnumba.ptx.memory import (
    global_quad,
    global_word,
    set_global_float,
    set_global_word,
    set_shared_quad,
    set_shared_word,
    shared_memory,
    shared_word,
)
from ssdnumba.ptx.registers import floats, words
from ssdnumba.ptx.threads import block_index, lane_index, sync_block, thread_index
from ssdnumba.runtime.language import Count, Kernel, Pointer, device, unrolled
from ssdnumba.tiles.fragments import clear, fragment_column
from ssdnumba.tiles.order import Order
from ssdnumba.tiles.padded import PaddedTile, add_product
from ssdnumba.tiles.products import finish, start_product, start_shared_product
from ssdnumba.tiles.ring import Ring
from ssdnumba.tiles.sizes import TILE_PAIRS
from ssdnumba.tiles.swizzled import Tile, load_fragment, swizzled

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
        return f"tests.tile_kernels:{'warp_product' if self.method == 'warp' else 'warpgroup_product'}"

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
    for chunk in range(thread_index(), size // 8, kernel.threads):
        set_shared_quad(target + swizzled(chunk // 8, chunk % 8), global_quad(source + 16 * chunk))


@device
def _stage_padded(kernel, target, source, order, rows, columns):
    lines, line_bytes = (
        (rows, columns * order.element.size) if order.row_major else (columns, rows * order.element.size)
    )
    for offset in range(16 * thread_index(), lines * line_bytes, 16 * kernel.threads):
        set_shared_quad(target + offset + 16 * (offset // line_bytes), global_quad(source + offset))
    return PaddedTile(target, line_bytes + 16, order)


@device
def _store_product(kernel, target, values):
    for i in unrolled(len(values)):
        row = thread_index() // 32 * 16 + lane_index() // 4 + 4 * (i & 2)
        set_global_float(target + 4 * (row * kernel.columns + fragment_column() + 8 * (i >> 2) + (i & 1)), values[i])


def warpgroup_product(kernel: Product, args: ProductArguments):
    a, b = Tile(shared_memory(), kernel.a_order), Tile(shared_memory() + SECOND_OPERAND, kernel.b_order)
    _stage_swizzled(kernel, a.address, args.a, kernel.rows * kernel.depth)
    _stage_swizzled(kernel, b.address, args.b, kernel.depth * kernel.columns)
    fence_for_async_readers()
    sync_block()
    total, pairs, block = floats(kernel.values), words(kernel.pairs), words(TILE_PAIRS)
    if kernel.from_registers:
        for index in unrolled(kernel.depth // 64):
            load_fragment(block, a.block(index))
            for i in range(len(block)):
                pairs[index * len(block) + i] = block[i]
        start_product(total, pairs, b, False)
    else:
        start_shared_product(total, a, b, kernel.depth, False)
    finish(total)
    _store_product(kernel, args.product, total)


def warp_product(kernel: Product, args: ProductArguments):
    a = _stage_padded(kernel, shared_memory(), args.a, kernel.a_order, kernel.rows, kernel.depth)
    b = _stage_padded(kernel, shared_memory() + SECOND_OPERAND, args.b, kernel.b_order, kernel.depth, kernel.columns)
    sync_block()
    total = floats(kernel.values)
    clear(total)
    add_product(total, a, b, kernel.depth)
    _store_product(kernel, args.product, total)


@dataclass(frozen=True)
class RingTrips(Kernel):
    stages: int
    source: str = SOURCE

    entry = "tests.tile_kernels:ring_trips"
    threads = 160  # two producers, which fill half a slot each, and three consumers
    shared_bytes = 2048


class RingArguments(NamedTuple):
    trips: Pointer  # for each block
    correct: Pointer  # for each block and consumer thread: the turns with the right payload


@device
def _dawdle(turn):
    """So that each side is sometimes the slow one."""
    for _ in range(((turn >> 4) * 7919 + (thread_index() // 32) * 104729) % 23):
        shared_word(shared_memory() + 128)


def ring_trips(kernel: RingTrips, args: RingArguments):
    ring, slots, warp = Ring(shared_memory(), kernel.stages), shared_memory() + 256, thread_index() // 32
    if thread_index() == 0:
        ring.set_up(0, 2, 3)
    sync_block()
    correct = 0
    for turn in range(global_word(args.trips + 4 * block_index())):
        if warp < 2:
            slot = slots + 256 * ring.wait_until_empty(turn)
            _dawdle(turn)
            set_shared_word(slot + 4 * thread_index(), 64 * turn + thread_index())
            ring.publish(turn)
        else:
            slot = slots + 256 * ring.wait_until_full(turn) + 4 * lane_index()
            _dawdle(turn)
            first, second = shared_word(slot), shared_word(slot + 128)
            correct += int(first == 64 * turn + lane_index() and second == first + 32)
            ring.release(turn)
    if warp >= 2:
        set_global_word(args.correct + 4 * (96 * block_index() + thread_index() - 64), correct)
