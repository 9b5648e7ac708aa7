"""A step of a few tokens, which first takes back the last step's rejected ones. A thread takes a channel."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Pointer, device, unrolled
from ssdnumba.dsl.ptx.memory import global_word, set_global_float
from ssdnumba.dsl.ptx.registers import floats
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.activations import sigmoid
from ssdnumba.dsl.tiles.elements import load_element, load_or_zero, store_element
from ssdnumba.dsl.tiles.sequences import NO_ROW, clamped, count_or_all, pool_row
from ssdnumba.dsl.tiles.sizes import ceil_div
from ssdnumba.ops.conv1d.kernels.config import ConvDrafts, DraftsArguments


def conv1d_drafts(kernel: ConvDrafts, args: DraftsArguments) -> None:
    join_earlier_kernels(kernel)
    step, blocks, last = args.step, ceil_div(args.step.channels, kernel.threads), kernel.width - 1
    batch, channel = cuda.blockIdx.x // blocks, cuda.blockIdx.x % blocks * kernel.threads + cuda.threadIdx.x
    if channel >= step.channels:
        return
    weights, window, state = floats(kernel.taps), floats(kernel.taps), step.state
    for tap in unrolled(kernel.width):
        weights[tap] = load_or_zero(step.weight, channel, tap, wanted=True)
    bias, row = load_or_zero(step.bias, channel, 0, wanted=True), pool_row(step.indices, batch, step.pool)
    is_real = row != NO_ROW
    if is_real:
        _roll_back(args, batch, row, channel)
    for tap in unrolled(last):
        window[tap] = load_element(state.at(row, channel, step.length - last + tap, 0), state.dtype, is_real)
    if is_real and args.tokens:
        _push(args, batch, row, channel)
    for token in range(args.tokens):
        total, window[last] = bias, load_element(step.x.at(batch, token, channel, 0), step.x.dtype, is_real)
        for tap in unrolled(kernel.width):
            total = cuda.fma(weights[tap], window[tap], total)
        for tap in unrolled(last):
            window[tap] = window[tap + 1]
        y = cuda.selp(is_real, total * cuda.selp(step.silu, sigmoid(total), 1.0), 0.0)
        store_element(step.y.at(batch, token, channel, 0), step.y.dtype, wanted=True, value=y)
        if step.live.present() and channel == 0:
            set_global_float(step.live.at(batch, token, 0, 0), 1.0 if is_real else 0.0)


@device
def _place_at(args: DraftsArguments, row: int, channel: int, undone: int, place: int) -> Pointer:
    """Among `undone` inputs that were pushed out and then the state's, oldest first."""
    return (
        args.undo.at(row, place, channel, 0) if place < undone else args.step.state.at(row, channel, place - undone, 0)
    )


@device
def _roll_back(args: DraftsArguments, batch: int, row: int, channel: int) -> None:
    state, length = args.step.state, args.step.length
    pending = clamped(global_word(args.pending.at(row, 0, 0, 0)), args.max_tokens)
    accepted = count_or_all(args.accepted, batch, pending)
    for distance in range(length if accepted < pending else 0):
        place = length - 1 - distance
        value = load_element(_place_at(args, row, channel, pending, accepted + place), state.dtype, wanted=True)
        store_element(state.at(row, channel, place, 0), state.dtype, wanted=True, value=value)


@device
def _push(args: DraftsArguments, batch: int, row: int, channel: int) -> None:
    state, x, length = args.step.state, args.step.x, args.step.length
    for place in range(length + args.tokens):
        source = state.at(row, channel, place, 0) if place < length else x.at(batch, place - length, channel, 0)
        value = load_element(source, state.dtype if place < length else x.dtype, wanted=True)
        store_element(_place_at(args, row, channel, args.tokens, place), state.dtype, wanted=True, value=value)
