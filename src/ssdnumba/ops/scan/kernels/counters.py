"""Clears a chunk scan's counters. Unlike a memset, a kernel lets the scan set itself up meanwhile."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Kernel, device
from ssdnumba.dsl.ptx.memory import set_global_word
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.ops.scan.kernels.config import ClearCounters, Counters


def clear_counters(kernel: ClearCounters, args: Counters) -> None:
    join_earlier_kernels(kernel)
    zero_counters(kernel, args)


@device
def zero_counters(kernel: Kernel, counters: Counters) -> None:
    for index in range(cuda.threadIdx.x, counters.total, kernel.threads):
        set_global_word(counters.first + 4 * index, 0)
