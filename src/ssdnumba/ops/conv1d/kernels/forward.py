"""y = silu(bias + the taps' products). Each input is read once, but for the window at a run's start."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, narrow, unrolled
from ssdnumba.dsl.ptx.memory import set_global_float
from ssdnumba.dsl.ptx.registers import Floats, floats
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.activations import sigmoid
from ssdnumba.dsl.tiles.elements import load_integer, load_or_zero, store_element
from ssdnumba.dsl.tiles.fragments import clear
from ssdnumba.dsl.tiles.sequences import NO_ROW, pool_row
from ssdnumba.dsl.tiles.sizes import WARP
from ssdnumba.dsl.tiles.tensor import Tensor
from ssdnumba.dsl.tiles.vectors import store_values, value_of
from ssdnumba.ops.conv1d.kernels.config import ConvForward, ForwardArguments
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
    scaled,
    slide,
    warp_of_grid,
)
from ssdnumba.plan.kernels.config import PADDING_MARK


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
    for token in range(run.first, run.stop if args.y.present() else 0, kernel.batch):
        advance(raw, ahead, kernel, inputs.x, run, token, run.stop)
        marks, target = marks_around(kernel, inputs, run, token), args.y.at(run.extent.batch, token, run.channel, 0)
        for t in unrolled(kernel.batch):
            mark = marks.of(kernel, t)
            for e in unrolled(vector.count):
                x = value_of(raw, t, e, vector, inputs.x.dtype)
                total = convolve(kernel, weights, window, mark, e, x)
                y[e] = scaled(kernel, mark, total * cuda.selp(inputs.silu, sigmoid(total), 1.0))
                slide(window, kernel, e, x)
            store_values(
                target + t * args.y.strides[1], vector, args.y.dtype, run.has_channels & (token + t < run.stop), y
            )
    if run.leads and run.extent.final_row != NO_ROW:
        _store_states(kernel, args, run)
    if args.live.present() and warp % inputs.warps_per_run == 0:
        for token in range(run.first + cuda.laneid, run.stop, WARP):
            is_padding = load_or_zero(inputs.marks, run.extent.batch, token, not kernel.plain) == PADDING_MARK
            set_global_float(
                args.live.at(run.extent.batch, token, 0, 0), 0.0 if run.extent.padding or is_padding else 1.0
            )


@device
def _store_states(kernel: ConvForward, args: ForwardArguments, run: Run) -> None:
    """The final state and the checkpoint.

    By the only run that reads the initial state, and oldest first, so that either may overwrite that.
    """
    inputs, extent, length = args.inputs, run.extent, args.inputs.final_length
    final, checkpoint, row, end = floats(kernel.vector.values), floats(kernel.vector.values), NO_ROW, extent.start
    if args.checkpoint_rows.present():
        tokens = load_integer(args.checkpoint_offsets, run.sequence)
        if 0 <= tokens <= extent.stop - extent.start:
            row, end = pool_row(args.checkpoint_rows, run.sequence, inputs.sequences.final_pool), end + narrow(tokens)
    oldest = first_kept_token(kernel, inputs, extent, extent.stop), first_kept_token(kernel, inputs, extent, end)
    for place in range(length):
        load_token(final, 0, kernel, inputs, run, extent.stop - length + place)
        if row != NO_ROW:
            load_token(checkpoint, 0, kernel, inputs, run, end - length + place)
            _store_place(args.final, run, row, place, checkpoint, end - length + place >= oldest[1])
        _store_place(args.final, run, extent.final_row, place, final, extent.stop - length + place >= oldest[0])


@device
def _store_place(pool: Tensor, run: Run, row: int, place: int, values: Floats, is_kept: bool) -> None:
    for e in unrolled(len(values)):
        store_element(
            pool.at(row, run.channel + e, place, 0), pool.dtype, run.has_channels, cuda.selp(is_kept, values[e], 0.0)
        )
