"""The gradients of dt and trap, from those of the weights and of the angles."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.ptx.memory import global_float_if
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.activations import sigmoid
from ssdnumba.dsl.tiles.elements import load_at, store_element
from ssdnumba.dsl.tiles.sequences import span_at
from ssdnumba.dsl.tiles.sizes import WARP, ceil_div
from ssdnumba.ops.mamba3.kernels.config import GradWeights, GradWeightsArguments


def grad_weights(kernel: GradWeights, args: GradWeightsArguments) -> None:
    join_earlier_kernels(kernel)
    scan, blocks = args.scan, ceil_div(args.scan.dims.nheads, WARP)
    span = span_at(scan.sequences, cuda.blockIdx.x // blocks, kernel.tokens)
    place = cuda.threadIdx.x // WARP
    batch = span.extent.batch
    token = span.token + place
    head = cuda.blockIdx.x % blocks * WARP + cuda.laneid
    if place >= span.tokens or head >= scan.dims.nheads:
        return
    is_live, is_first = place < span.live(), token == span.extent.start
    dt = load_at(scan.inputs.dt, batch, token, head, is_live)
    trap = load_at(scan.inputs.trap, batch, token, head, is_live)
    down = global_float_if(is_live, args.dweights.at(batch, token, head, 0))
    down += global_float_if(is_live, args.down_dt.at(batch, token, head, 0))
    dearlier = global_float_if(is_live & (not is_first), args.dweights.at(batch, token - 1, head, 0))
    dearlier += load_at(args.dfirst_weight, span.sequence, head, 0, is_live & is_first)
    mix, rest = sigmoid(trap), sigmoid(-trap)
    ddt = cuda.fma(mix, down, rest * dearlier)
    for tile in range(scan.phases.tiles):
        ddt += global_float_if(is_live, args.dturning_dt.at(tile, batch, token, head))
    store_element(args.ddt.at(batch, token, head, 0), args.ddt.dtype, True, ddt)
    store_element(args.dtrap.at(batch, token, head, 0), args.dtrap.dtype, True, dt * mix * rest * (down - dearlier))
