"""What several kernels make of one token's inputs."""

import math

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Long, Pointer, device, widen
from ssdnumba.dsl.ptx.arithmetic import at_least, at_most, nearest_integer
from ssdnumba.dsl.ptx.memory import FloatPair
from ssdnumba.dsl.tiles.activations import sigmoid
from ssdnumba.dsl.tiles.elements import load_element
from ssdnumba.dsl.tiles.rotations import TURN, load_pair
from ssdnumba.dsl.tiles.tensor import Matrix, Tensor
from ssdnumba.ops.mamba3.kernels.config import Inputs

_LAST_ANGLE = math.floor(TURN * 2**21) / 2**21  # the largest float32 under 2 pi


@device
def load_at(tensor: Tensor, i: int, j: int, k: int, wanted: bool) -> float:
    """Or 0, also from an absent tensor."""
    return load_element(tensor.at(i, j, k, 0), tensor.dtype, wanted & tensor.present())


@device
def row_of(tensor: Tensor, address: Pointer, stride: Long, columns: int) -> Matrix:
    """It is empty if the tensor is absent."""
    return Matrix(address, tensor.dtype, widen(0), stride, int(tensor.present()), columns)


@device
def vector_of(tensor: Tensor, row: int, head: int, width: int) -> Matrix:
    """Of a (row, head, channel) tensor."""
    return row_of(tensor, tensor.at(row, head, 0, 0), tensor.strides[2], width)


@device
def load_bias(bias: Tensor, head: int, pair: int, dstate: int) -> FloatPair:
    return load_pair(row_of(bias, bias.at(head, 0, 0, 0), bias.strides[1], dstate), 0, pair)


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
