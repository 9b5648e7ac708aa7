"""y = silu(bias + the taps' products). Each input is read once, but for the window at a run's start."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.memory import set_global_float
from ssdnumba.dsl.ptx.registers import floats
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.activations import sigmoid
from ssdnumba.dsl.tiles.elements import store_element
from ssdnumba.dsl.tiles.fragments import clear
from ssdnumba.dsl.tiles.sequences import NO_ROW
from ssdnumba.dsl.tiles.sizes import WARP
from ssdnumba.dsl.tiles.vectors import store_values, value_of
from ssdnumba.ops.conv1d.kernels.config import BATCH, ConvForward, ForwardArguments
from ssdnumba.ops.conv1d.kernels.runs import (
    Run,
    advance,
    convolve,
    fetch_batch,
    first_kept_token,
    load_token,
    load_weights,
    load_window,
    marks_around,
    run_of,
    slide,
    warp_of_grid,
)


def conv1d_forward(kernel: ConvForward, args: ForwardArguments) -> None:
    join_earlier_kernels(kernel)
    inputs, vector, warp = args.inputs, kernel.vector, warp_of_grid(kernel)
    if warp >= inputs.runs * inputs.warps_per_run:
        return
    weights, window = floats(kernel.weight_values), floats(kernel.window_values)
    raw, y, run = floats(kernel.batch_words), floats(vector.values), run_of(kernel, inputs, warp)
    ahead = floats(kernel.batch_words)
    fetch_batch(ahead, kernel, inputs.x, run, run.first, run.stop)
    load_weights(weights, kernel, inputs, run)
    load_window(window, kernel, inputs, run)
    if run.extent.padding:  # its inputs read as zeros, so without the bias its outputs are too
        clear(weights)
    for token in range(run.first, run.stop, BATCH):
        advance(raw, ahead, kernel, inputs.x, run, token, run.stop)
        marks, target = marks_around(kernel, inputs, run, token), args.y.at(run.extent.batch, token, run.channel, 0)
        for t in unrolled(BATCH):
            mark = marks.of(t)
            for e in unrolled(vector.count):
                x = value_of(raw, t, e, vector, inputs.x.dtype)
                total = convolve(kernel, weights, window, mark, e, x)
                activated = total * cuda.selp(inputs.silu, sigmoid(total), 1.0)
                y[e] = cuda.selp(mark.is_kept, activated, 0.0)
                slide(window, kernel, e, x)
            store_values(
                target + t * args.y.strides[1], vector, args.y.dtype, run.has_channels & (token + t < run.stop), y
            )
    if run.leads and run.extent.final_row != NO_ROW:
        _store_final_state(kernel, args, run)
    if args.live.present() and warp % inputs.warps_per_run == 0:
        for token in range(run.first + cuda.laneid, run.stop, WARP):
            set_global_float(args.live.at(run.extent.batch, token, 0, 0), 0.0 if run.extent.padding else 1.0)


@device
def _store_final_state(kernel: ConvForward, args: ForwardArguments, run: Run) -> None:
    """By the only run that reads the initial state, and oldest first, so that the two may be one tensor."""
    values, extent, length = floats(kernel.vector.values), run.extent, args.inputs.final_length
    oldest = first_kept_token(kernel, args.inputs, extent)
    for place in range(length):
        token = extent.stop - length + place
        load_token(values, 0, kernel, args.inputs, run, token)
        for e in unrolled(len(values)):
            address = args.final.at(extent.final_row, run.channel + e, place, 0)
            store_element(address, args.final.dtype, run.has_channels, cuda.selp(token >= oldest, values[e], 0.0))
