"""The convolution's gradients, in one pass that recomputes the forward.

With g the gradient before the activation, dx_t is the sum over taps of weight g_(t + distance). So it
is complete `width - 1` tokens after t, and a run reads that many tokens past its end.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.arithmetic import opaque
from ssdnumba.dsl.ptx.memory import set_global_float
from ssdnumba.dsl.ptx.registers import Floats, floats
from ssdnumba.dsl.tiles.activations import sigmoid, silu_slope
from ssdnumba.dsl.tiles.elements import load_element, store_element
from ssdnumba.dsl.tiles.fragments import clear
from ssdnumba.dsl.tiles.sequences import NO_ROW
from ssdnumba.dsl.tiles.vectors import store_values, value_of
from ssdnumba.ops.conv1d.kernels.config import BackwardArguments, ConvBackward
from ssdnumba.ops.conv1d.kernels.runs import (
    Mark,
    Run,
    advance,
    convolve,
    fetch_batch,
    first_kept_token,
    load_weights,
    load_window,
    marks_around,
    run_of,
    scaled,
    slide,
    tap_input,
    warp_of_grid,
)


def conv1d_backward(kernel: ConvBackward, args: BackwardArguments) -> None:
    inputs, vector, warp, lag = args.inputs, kernel.vector, warp_of_grid(kernel), kernel.width - 1
    if warp >= inputs.runs * inputs.warps_per_run:
        return
    weights, dweights = floats(kernel.weight_values), floats(kernel.weight_values)
    window, pending, dx = floats(kernel.window_values), floats(kernel.window_values), floats(vector.values)
    raw_x, raw_dy, run = floats(kernel.batch_words), floats(kernel.batch_words), run_of(kernel, inputs, warp)
    load_weights(weights, kernel, inputs, run)
    load_window(window, kernel, inputs, run)
    clear(dweights)
    clear(pending)
    oldest, read_stop = (
        first_kept_token(kernel, inputs, run.extent, run.extent.stop),
        min(run.stop + lag, run.extent.stop),
    )
    x_ahead, dy_ahead = floats(kernel.batch_words), floats(kernel.batch_words)
    fetch_batch(x_ahead, kernel, inputs.x, run, run.first, read_stop)
    fetch_batch(dy_ahead, kernel, args.dy, run, run.first, read_stop)
    for token in range(run.first, run.stop + lag, kernel.batch):
        advance(raw_x, x_ahead, kernel, inputs.x, run, token, read_stop)
        advance(raw_dy, dy_ahead, kernel, args.dy, run, token, read_stop)
        marks = marks_around(kernel, inputs, run, token)
        channel = run.channel if kernel.plain else opaque(run.channel)  # no register is left to keep its address
        target = args.dx.at(run.extent.batch, token - lag, channel, 0)
        for t in unrolled(kernel.batch):
            mark = marks.of(kernel, t)
            for e in unrolled(vector.count):
                x = value_of(raw_x, t, e, vector, inputs.x.dtype)
                total = convolve(kernel, weights, window, mark, e, x)
                g = value_of(raw_dy, t, e, vector, args.dy.dtype) * cuda.selp(
                    inputs.silu, silu_slope(total, sigmoid(total)), 1.0
                )
                g = scaled(kernel, mark, g)
                _add_to_weights(dweights, kernel, window, mark, e, x, cuda.selp(token + t < run.stop, g, 0.0))
                dx[e] = _pass_back(pending, kernel, weights, mark, e, g)
                slide(window, kernel, e, x)
            done = token + t - lag
            if not kernel.plain and done < run.stop:
                _exchange_with_states(dx, args, run, done, oldest)
            is_ours = run.has_channels & (done >= run.first) & (done < run.stop)
            store_values(target + t * args.dx.strides[1], vector, args.dx.dtype, is_ours, dx)
    if not kernel.plain and run.leads:
        for token in range(run.first - inputs.initial_length, run.first - lag):  # no tap reaches these
            clear(dx)
            _exchange_with_states(dx, args, run, token, oldest)
    if run.has_channels:
        for e in unrolled(vector.count):
            for tap in unrolled(kernel.width):
                set_global_float(args.dweight.at(run.number, run.channel + e, tap, 0), dweights[tap * vector.count + e])
            set_global_float(
                args.dbias.at(run.number, run.channel + e, 0, 0), dweights[kernel.width * vector.count + e]
            )


@device
def _add_to_weights(
    dweights: Floats, kernel: ConvBackward, window: Floats, mark: Mark, e: int, x: float, g: float
) -> None:
    count, last = kernel.vector.count, kernel.width - 1
    for tap in unrolled(last):
        dweights[tap * count + e] = cuda.fma(g, tap_input(kernel, window, mark, tap, e), dweights[tap * count + e])
    newest = x if kernel.plain else cuda.selp(mark.scale != 0.0, x, 0.0)  # padding may hold NaN
    dweights[last * count + e] = cuda.fma(g, newest, dweights[last * count + e])
    dweights[kernel.width * count + e] += g


@device
def _pass_back(pending: Floats, kernel: ConvBackward, weights: Floats, mark: Mark, e: int, g: float) -> float:
    """Adds a token's share to the dx of those that it read. Returns the oldest, which is now complete."""
    count, last = kernel.vector.count, kernel.width - 1
    for tap in unrolled(last):
        share = cuda.selp(mark.reach >= last - tap, g, 0.0)
        pending[tap * count + e] = cuda.fma(weights[tap * count + e], share, pending[tap * count + e])
    complete = pending[e]
    slide(pending, kernel, e, weights[last * count + e] * g)
    return complete


@device
def _exchange_with_states(dx: Floats, args: BackwardArguments, run: Run, token: int, oldest: int) -> None:
    """Adds the final state's gradient. Before the sequence's start, the sum is the initial state's."""
    inputs, extent = args.inputs, run.extent
    if args.dfinal.present() and token >= oldest and not extent.padding:
        for e in unrolled(len(dx)):
            address = args.dfinal.at(run.sequence, run.channel + e, inputs.final_length + token - extent.stop, 0)
            dx[e] += load_element(address, args.dfinal.dtype, run.has_channels)
    if token < extent.start and run.leads and extent.initial_row != NO_ROW:
        for e in unrolled(len(dx)):
            address = args.dinitial.at(run.sequence, run.channel + e, inputs.initial_length + token - extent.start, 0)
            store_element(address, args.dinitial.dtype, run.has_channels, dx[e])
