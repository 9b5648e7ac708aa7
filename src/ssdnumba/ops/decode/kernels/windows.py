"""One channel of a convolution's step. Its window is the last inputs in the state, and then the token.

`conv1d_step` has the same arithmetic written out, since on these pieces it is up to 15% slower.
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.registers import Floats
from ssdnumba.dsl.tiles.activations import sigmoid
from ssdnumba.dsl.tiles.elements import load_element, load_or_zero, store_element
from ssdnumba.ops.decode.kernels.config import Convolution


class Channel(NamedTuple):
    batch: int
    row: int  # of the pool
    number: int
    is_real: bool


@device
def fetch_window(window: Floats, convolution: Convolution, channel: Channel) -> None:
    state, last = convolution.state, len(window) - 1
    first = state.at(channel.row, channel.number, convolution.length - last, 0)
    window[last] = load_element(
        convolution.x.at(channel.batch, channel.number, 0, 0), convolution.x.dtype, channel.is_real
    )
    for tap in unrolled(last):
        window[tap] = load_element(first + tap * state.strides[2], state.dtype, channel.is_real)


@device
def fetch_taps(taps: Floats, convolution: Convolution, number: int, wanted: bool) -> float:
    """Returns the bias."""
    bias, weight = load_or_zero(convolution.bias, number, 0, wanted), convolution.weight
    first = weight.at(number, 0, 0, 0)
    for tap in unrolled(len(taps)):
        taps[tap] = load_element(first + tap * weight.strides[1], weight.dtype, wanted)
    return bias


@device
def convolved(window: Floats, taps: Floats, bias: float, silu: int) -> float:
    total = bias
    for tap in unrolled(len(window)):
        total = cuda.fma(taps[tap], window[tap], total)
    return total * cuda.selp(silu, sigmoid(total), 1.0)


@device
def push_window(window: Floats, convolution: Convolution, channel: Channel) -> None:
    """The state gains the token, and loses its oldest input."""
    state, stride, spare = convolution.state, convolution.state.strides[2], convolution.length - len(window)
    oldest = state.at(channel.row, channel.number, 0, 0)
    for place in range(spare):  # a state that is longer than the window
        later = load_element(oldest + (place + 1) * stride, state.dtype, channel.is_real)
        store_element(oldest + place * stride, state.dtype, channel.is_real, later)
    first = oldest + spare * stride
    for tap in unrolled(len(window)):
        store_element(first + tap * stride, state.dtype, channel.is_real & (spare + tap >= 0), window[tap])
