"""Describes (batch, token, head, channel) tensors to TMA. `tiles.boxes` gives the matching coordinates."""

from ssdnumba.layout import ALIGNMENT
from ssdnumba.plan.operand import Operand
from ssdnumba.runtime.language import TensorMap
from ssdnumba.tiles.sizes import TILE

TOKEN_AXIS, CHANNEL_AXIS = 1, 3
STRIDE_LIMIT = 2**36  # TMA takes 2**40, but a window of 64 tokens must not reach below address 0
_BOX = (TILE, TILE, 1, 1, 1)


def tma_can_read(operand: Operand, dense_axis: int) -> bool:
    moving = [stride for size, stride in zip(operand.shape, operand.byte_strides, strict=True) if size > 1]
    return operand.is_vectorisable(dense_axis) and all(0 < stride < STRIDE_LIMIT for stride in moving)


def tensor_map(operand: Operand, dense_axis: int) -> TensorMap:
    batch, tokens, heads, channels = operand.shape
    batch_stride, token_stride, head_stride, channel_stride = (stride or ALIGNMENT for stride in operand.byte_strides)
    if dense_axis == TOKEN_AXIS:
        sizes, strides = (tokens, channels, heads, 1, batch), (channel_stride, head_stride, ALIGNMENT, batch_stride)
        return TensorMap(operand.address, sizes, strides, _BOX)
    sizes, strides = (channels, TILE, heads, tokens + 1, batch), (token_stride, head_stride, token_stride, batch_stride)
    return TensorMap(operand.address.moved(-TILE * token_stride), sizes, strides, _BOX)
