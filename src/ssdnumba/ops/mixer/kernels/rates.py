"""A = -exp(A_log). With the gradient of A as a factor, the same gives the gradient of A_log."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.activations import rate_from_log
from ssdnumba.dsl.tiles.elements import load_or_zero, store_element
from ssdnumba.ops.mixer.kernels.config import Rates, RatesArguments


def rates(kernel: Rates, args: RatesArguments) -> None:
    join_earlier_kernels(kernel)
    head = cuda.blockIdx.x * kernel.threads + cuda.threadIdx.x
    exists = head < args.nheads
    factor = cuda.selp(args.factor.present(), load_or_zero(args.factor, head, 0, exists), 1.0)
    A = rate_from_log(load_or_zero(args.A_log, head, 0, exists))
    store_element(args.out.at(head, 0, 0, 0), args.out.dtype, exists, A * factor)
