"""Turns the summaries of shares into the states at their cuts: state = decay * the one before + summary."""

from ssdnumba.kernels.variants import Combine, CombineArguments
from ssdnumba.ptx.arithmetic import fma
from ssdnumba.ptx.memory import global_float, global_float_quad, global_word, set_global_float_quad
from ssdnumba.ptx.registers import floats, words
from ssdnumba.ptx.threads import block_index, let_next_kernel_start, thread_index, wait_for_earlier_kernels
from ssdnumba.runtime.language import Count, unrolled
from ssdnumba.tiles.quads import quad_of, set_quad

BATCH = Count(8)  # slots whose loads are in flight together
BATCH_VALUES = Count(4 * BATCH.count)


def combine(kernel: Combine, args: CombineArguments) -> None:
    """The blocks of a chain's first slot walk the slots that continue it. All others leave at once."""
    let_next_kernel_start()
    wait_for_earlier_kernels()
    carry, last = args.carry, args.slots - 1
    rest, part = block_index() // args.blocks_per_strip, block_index() % args.blocks_per_strip
    first, strip = rest // args.strips, rest % args.strips
    if global_word(carry.flags + 4 * first) or not global_word(carry.flags + 4 * min(first + 1, last)):
        return
    mine = carry.states.at(0, strip, 0, part * kernel.block_values + 4 * thread_index())
    continues, decays, summaries = words(BATCH), floats(BATCH), floats(BATCH_VALUES)
    a, b, c, d = global_float_quad(mine + first * carry.states.strides[0])
    for base in range(first + 1, args.slots, BATCH.count):
        for i in unrolled(BATCH.count):
            slot = min(base + i, last)
            continues[i] = global_word(carry.flags + 4 * slot)
            decays[i] = global_float(carry.decays + 4 * (slot * args.strips + strip))
            set_quad(summaries, i, global_float_quad(mine + slot * carry.states.strides[0]))
        for i in unrolled(BATCH.count):
            if base + i > last or not continues[i]:
                return
            decay, added = decays[i], quad_of(summaries, i)
            a, b = fma(a, decay, added[0]), fma(b, decay, added[1])
            c, d = fma(c, decay, added[2]), fma(d, decay, added[3])
            set_global_float_quad(mine + (base + i) * carry.states.strides[0], (a, b, c, d))
