"""What the forward and the backward share: a warp's run of tokens, and the window that slides along it."""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.registers import Floats, floats
from ssdnumba.dsl.ptx.threads import uniform
from ssdnumba.dsl.tiles.elements import load_element, load_or_zero
from ssdnumba.dsl.tiles.sequences import NO_ROW, Extent, extent_of, locate_interval
from ssdnumba.dsl.tiles.sizes import WARP
from ssdnumba.dsl.tiles.tensor import Tensor
from ssdnumba.dsl.tiles.vectors import fetch_vector, value_of
from ssdnumba.ops.conv1d.kernels.config import Conv, ConvInputs
from ssdnumba.plan.kernels.config import PADDING_MARK

LOOKBACK = 4  # tokens, more than a window reaches


class Run(NamedTuple):
    number: int
    sequence: int
    extent: Extent
    first: int  # the tokens
    stop: int
    leads: bool  # it is its sequence's first, which even an empty sequence has
    channel: int  # this lane's first
    has_channels: bool


class Mark(NamedTuple):
    reach: int  # how many of the tokens before this one are in its document, up to the window
    scale: float  # of its result. With 0, not even a NaN is left


class Marks(NamedTuple):
    """Of the tokens from `LOOKBACK` before a batch on."""

    resets: int  # a bit for each
    scale: float  # one in each lane

    @device
    def of(self, kernel: Conv, token: int) -> Mark:
        latest = self.resets >> (LOOKBACK + token - 2)
        reach = cuda.selp(latest & 4, 0, cuda.selp(latest & 2, 1, cuda.selp(latest & 1, 2, 3)))
        return Mark(int(reach), 1.0 if kernel.plain else cuda.shfl_sync(ALL_LANES, self.scale, LOOKBACK + token))


@device
def warp_of_grid(kernel: Conv) -> int:
    return uniform(cuda.blockIdx.x * (kernel.threads // WARP) + cuda.threadIdx.x // WARP)


@device
def run_of(kernel: Conv, inputs: ConvInputs, warp: int) -> Run:
    number, sequences = warp // inputs.warps_per_run, inputs.sequences
    sequence, index = locate_interval(sequences, number, inputs.run_length)
    extent = extent_of(sequences, sequence)
    first = min(extent.start + index * inputs.run_length, extent.stop)
    channel = (warp % inputs.warps_per_run * WARP + cuda.laneid) * kernel.vector.count
    stop = min(first + inputs.run_length, extent.stop)
    return Run(number, sequence, extent, first, stop, index == 0, channel, channel < inputs.channels)


@device
def load_weights(weights: Floats, kernel: Conv, inputs: ConvInputs, run: Run) -> None:
    vector, count, raw = kernel.vector, kernel.vector.count, floats(kernel.weight_values)
    if count > 1 and inputs.weights_are_vectors:
        first, bias = inputs.weight.at(run.channel, 0, 0, 0), inputs.bias.at(run.channel, 0, 0, 0)
        for i in unrolled(kernel.width):
            fetch_vector(raw, i, vector, first + 4 * vector.words * i, inputs.x.dtype, run.has_channels)
        fetch_vector(raw, kernel.width, vector, bias, inputs.x.dtype, run.has_channels & inputs.bias.present())
        for e in unrolled(count):
            for tap in unrolled(kernel.width):
                weights[tap * count + e] = value_of(raw, 0, e * kernel.width + tap, vector, inputs.x.dtype)
            weights[kernel.width * count + e] = value_of(raw, kernel.width, e, vector, inputs.x.dtype)
        return
    for e in unrolled(count):
        for tap in unrolled(kernel.width):
            weights[tap * count + e] = load_or_zero(inputs.weight, run.channel + e, tap, run.has_channels)
        weights[kernel.width * count + e] = load_or_zero(inputs.bias, run.channel + e, 0, run.has_channels)


@device
def load_token(values: Floats, at: int, kernel: Conv, inputs: ConvInputs, run: Run, token: int) -> None:
    """Before the sequence's start it comes from the initial state, or is zero."""
    extent, x, initial = run.extent, inputs.x, inputs.initial
    address, stride, dtype, exists = (
        x.at(extent.batch, token, run.channel, 0),
        x.strides[2],
        x.dtype,
        not extent.padding,
    )
    if token < extent.start:
        place = inputs.initial_length + token - extent.start
        address, stride, dtype = (
            initial.at(extent.initial_row, run.channel, place, 0),
            initial.strides[1],
            initial.dtype,
        )
        exists = extent.initial_row != NO_ROW and place >= 0
    for e in unrolled(kernel.vector.count):
        values[at + e] = load_element(address + e * stride, dtype, exists & run.has_channels)


@device
def load_window(window: Floats, kernel: Conv, inputs: ConvInputs, run: Run) -> None:
    vector, oldest, raw = kernel.vector, run.first - (kernel.width - 1), floats(kernel.batch_words)
    if oldest >= run.extent.start:
        fetch_batch(raw, kernel, inputs.x, run, oldest, oldest + kernel.width - 1)
        for tap in unrolled(kernel.width - 1):
            for e in unrolled(vector.count):
                window[tap * vector.count + e] = value_of(raw, tap, e, vector, inputs.x.dtype)
        return
    for tap in unrolled(kernel.width - 1):
        load_token(window, tap * vector.count, kernel, inputs, run, oldest + tap)


@device
def fetch_batch(raw: Floats, kernel: Conv, tensor: Tensor, run: Run, token: int, stop: int) -> None:
    address, is_read = tensor.at(run.extent.batch, token, run.channel, 0), run.has_channels & (not run.extent.padding)
    for t in unrolled(kernel.batch):
        fetch_vector(raw, t, kernel.vector, address + t * tensor.strides[1], tensor.dtype, is_read & (token + t < stop))


@device
def advance(raw: Floats, ahead: Floats, kernel: Conv, tensor: Tensor, run: Run, token: int, stop: int) -> None:
    """`raw` gets the batch at `token`, and the loads of the next one start, to arrive during the arithmetic."""
    for i in unrolled(len(raw)):
        raw[i] = ahead[i]
    fetch_batch(ahead, kernel, tensor, run, token + kernel.batch, stop)


@device
def marks_around(kernel: Conv, inputs: ConvInputs, run: Run, token: int) -> Marks:
    if kernel.plain:
        return Marks(0, 1.0)
    mine, extent = token - LOOKBACK + cuda.laneid, run.extent
    exists = (mine >= extent.start) & (mine < extent.stop)
    mark = cuda.selp(mine < extent.stop, load_or_zero(inputs.marks, extent.batch, mine, exists), PADDING_MARK)
    mask = cuda.selp(inputs.mask.present(), load_or_zero(inputs.mask, extent.batch, mine, exists), 1.0)
    return Marks(cuda.ballot_sync(ALL_LANES, mark != 0.0), cuda.selp(mark == PADDING_MARK, 0.0, mask))


@device
def scaled(kernel: Conv, mark: Mark, value: float) -> float:
    return value if kernel.plain else cuda.selp(mark.scale != 0.0, value * mark.scale, 0.0)


@device
def tap_input(kernel: Conv, window: Floats, mark: Mark, tap: int, e: int) -> float:
    """A selection and not a product, so that another document's NaN stays there."""
    value = window[tap * kernel.vector.count + e]
    return cuda.selp(mark.reach >= kernel.width - 1 - tap, value, 0.0)


@device
def convolve(kernel: Conv, weights: Floats, window: Floats, mark: Mark, e: int, x: float) -> float:
    count, total = kernel.vector.count, weights[kernel.width * kernel.vector.count + e]
    for tap in unrolled(kernel.width - 1):
        total = cuda.fma(weights[tap * count + e], tap_input(kernel, window, mark, tap, e), total)
    return cuda.fma(weights[(kernel.width - 1) * count + e], x, total)


@device
def slide(window: Floats, kernel: Conv, e: int, newest: float) -> None:
    for tap in unrolled(kernel.width - 2):
        window[tap * kernel.vector.count + e] = window[(tap + 1) * kernel.vector.count + e]
    window[(kernel.width - 2) * kernel.vector.count + e] = newest


@device
def first_kept_token(kernel: Conv, inputs: ConvInputs, extent: Extent, stop: int) -> int:
    """The oldest that the state before token `stop` holds, which is of the last document."""
    oldest = stop - inputs.final_length
    for token in range(max(extent.start, oldest), extent.start if kernel.plain else stop):
        mark = load_or_zero(inputs.marks, extent.batch, token, wanted=True)
        if mark != 0.0:
            oldest = token + int(mark == PADDING_MARK)
    return oldest
