"""Writes each head's k and q, for a scan that cannot make them. A lane takes one pair of columns."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import unrolled
from ssdnumba.dsl.ptx.registers import floats
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.phases import RUN, TILE_ANGLES
from ssdnumba.dsl.tiles.rotations import load_pair, store_pair, turned
from ssdnumba.dsl.tiles.sequences import span_at
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, WARP, ceil_div
from ssdnumba.dsl.tiles.tensor import tokens_of
from ssdnumba.ops.mamba3.kernels.config import Rotate, RotateArguments
from ssdnumba.ops.mamba3.kernels.terms import (
    RUN_PAIRS,
    load_bias,
    load_directions,
    pair_of,
    plus,
    record_of,
)


def rotate(kernel: Rotate, args: RotateArguments) -> None:
    join_earlier_kernels(kernel)
    scan, inputs, dims = args.scan, args.scan.inputs, args.scan.dims
    tiles = ceil_div(args.scan.dims.dstate, TILE)
    rest, tile = cuda.blockIdx.x // tiles, cuda.blockIdx.x % tiles
    span = span_at(scan.sequences, rest // dims.nheads, CHUNK)
    head = rest % dims.nheads
    batch = span.extent.batch
    tokens = span.live()
    pair = tile * TILE_ANGLES + cuda.laneid
    directions, pairs = floats(RUN_PAIRS), floats(RUN_PAIRS)
    for source, bias, target in ((inputs.B, inputs.B_bias, args.k), (inputs.C, inputs.C_bias, args.q)):
        values = tokens_of(source, batch, span.token, tokens, head // dims.heads_per_group, dims.dstate)
        results = tokens_of(target, batch, span.token, tokens, head, dims.dstate)
        offset = load_bias(bias, head, pair, dims.dstate)
        for first in range(cuda.threadIdx.x // WARP * RUN.count, tokens, kernel.threads // WARP * RUN.count):
            for i in unrolled(RUN.count):
                pairs[2 * i], pairs[2 * i + 1] = plus(load_pair(values, first + i, pair), offset)
            load_directions(directions, scan, record_of(scan, span, head), tile, first, wanted=True)
            for i in unrolled(RUN.count):
                store_pair(results, first + i, pair, turned(pair_of(pairs, i), pair_of(directions, i)))
