"""Turns the summaries of work ranges into the states at their cuts: state = decay * the one before + summary."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Count, device, unrolled
from ssdnumba.dsl.ptx.memory import global_float, global_float_quad, global_word, set_global_float_quad
from ssdnumba.dsl.ptx.registers import floats, words
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.quads import quad_of, set_quad
from ssdnumba.ops.scan.kernels.config import Combine, CombineArguments

BATCH = Count(12)  # slots whose loads are in flight together
BATCH_VALUES = Count(4 * BATCH.count)


def combine(kernel: Combine, args: CombineArguments) -> None:
    """A block takes one part of a head tile, in the chains that start among its slots."""
    join_earlier_kernels(kernel)
    rest, part = cuda.blockIdx.x // args.blocks_per_head_tile, cuda.blockIdx.x % args.blocks_per_head_tile
    start, head_tile = rest // args.head_tiles * kernel.block_slots, rest % args.head_tiles
    for slot in range(start, min(start + kernel.block_slots, args.slots - 1)):
        if not global_word(args.carry.flags + 4 * slot) and global_word(args.carry.flags + 4 * (slot + 1)):
            _walk_chain(kernel, args, slot, head_tile, part)


@device
def _walk_chain(kernel: Combine, args: CombineArguments, first: int, head_tile: int, part: int) -> None:
    carry, last = args.carry, args.slots - 1
    mine = carry.states.at(0, head_tile, 0, part * kernel.block_values + 4 * cuda.threadIdx.x)
    warp = 4 * part // args.blocks_per_head_tile  # that held these rows
    continues, decays, summaries = words(BATCH), floats(BATCH), floats(BATCH_VALUES)
    a, b, c, d = global_float_quad(mine + first * carry.states.strides[0])
    for base in range(first + 1, args.slots, BATCH.count):
        for i in unrolled(BATCH.count):
            slot = min(base + i, last)
            continues[i] = global_word(carry.flags + 4 * slot)
            decays[i] = global_float(carry.decays + 16 * (slot * args.head_tiles + head_tile) + 4 * warp)
            set_quad(summaries, i, global_float_quad(mine + slot * carry.states.strides[0]))
        for i in unrolled(BATCH.count):
            if base + i > last or not continues[i]:
                return
            decay, added = decays[i], quad_of(summaries, i)
            a, b = cuda.fma(a, decay, added[0]), cuda.fma(b, decay, added[1])
            c, d = cuda.fma(c, decay, added[2]), cuda.fma(d, decay, added[3])
            set_global_float_quad(mine + (base + i) * carry.states.strides[0], (a, b, c, d))
