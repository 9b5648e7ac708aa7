"""What several kernels make of one token's inputs."""

import math

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import F32, Count, Pointer, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import at_least, at_most, bits_of, nearest_integer
from ssdnumba.dsl.ptx.memory import FloatPair, global_float_if, global_float_pair_of_row_if, global_float_quad_if
from ssdnumba.dsl.ptx.registers import Floats
from ssdnumba.dsl.tiles.activations import sigmoid
from ssdnumba.dsl.tiles.elements import load_at
from ssdnumba.dsl.tiles.phases import RUN, Phases, added_offset, starts_offset
from ssdnumba.dsl.tiles.rotations import TURN, direction_of, from_fixed_point, load_pair
from ssdnumba.dsl.tiles.sequences import Span, chunk_in_row
from ssdnumba.dsl.tiles.tensor import Tensor, row_of
from ssdnumba.ops.mamba3.kernels.config import Inputs, Scan

RUN_PAIRS = Count(2 * RUN.count)  # values: a pair for each token
_LAST_ANGLE = math.floor(TURN * 2**21) / 2**21  # the largest float32 under 2 pi


@device
def load_bias(bias: Tensor, head: int, pair: int, dstate: int) -> FloatPair:
    return load_pair(row_of(bias, bias.at(head, 0, 0, 0), bias.strides[1], dstate), 0, pair)


@device
def pair_of(values: Floats, index: int) -> FloatPair:
    return values[2 * index], values[2 * index + 1]


@device
def plus(first: FloatPair, second: FloatPair) -> FloatPair:
    return first[0] + second[0], first[1] + second[1]


@device
def weights_of(dt: float, trap: float) -> FloatPair:
    """What a token gives its own x and k, and those of the token before."""
    return dt * sigmoid(trap), dt * sigmoid(-trap)


@device
def load_weights(inputs: Inputs, batch: int, token: int, head: int, wanted: bool) -> FloatPair:
    return weights_of(load_at(inputs.dt, batch, token, head, wanted), load_at(inputs.trap, batch, token, head, wanted))


@device
def rate_of(angle: float) -> float:
    """pi tanh(angle), in turns."""
    return sigmoid(2.0 * angle) - 0.5


@device
def on_circle(radians: float) -> float:
    """Into [0, 2 pi)."""
    rest = cuda.fma(nearest_integer(radians * (1 / TURN) - 0.5), -TURN, radians)
    return at_most(at_least(rest, 0.0), _LAST_ANGLE)


@device
def record_of(scan: Scan, span: Span, head: int) -> Pointer:
    """Of the span's first chunk."""
    return scan.phases.record_at(span.extent.batch, head, chunk_in_row(scan.sequences, span.sequence, span.token))


@device
def phase_size(phases: Phases) -> int:
    return 4 if phases.records.dtype == F32.code else 2


@device
def load_directions(directions: Floats, scan: Scan, record: Pointer, tile: int, token: int, wanted: bool) -> None:
    """The cosine and sine of each token of a run, with the lane as the angle."""
    size, turns = phase_size(scan.phases), wanted & (tile < scan.phases.tiles)
    start = global_float_if(turns, record + starts_offset(tile, size) + 4 * cuda.laneid)
    address = record + added_offset(tile, token, cuda.laneid, size)
    wide = global_float_quad_if(turns & (size == 4), address)
    narrow = global_float_pair_of_row_if(turns & (size == 2), address)
    for i in unrolled(RUN.count):
        added = cuda.selp(size == 4, wide[i], from_fixed_point(bits_of(narrow[i >> 1]), i & 1))
        directions[2 * i], directions[2 * i + 1] = direction_of(start + added)
