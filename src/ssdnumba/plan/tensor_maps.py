"""Describes (batch, token, head, channel) tensors to TMA. `tiles.boxes` gives the matching coordinates."""

from ssdnumba.dsl.language import NO_MAP, TensorMap
from ssdnumba.dsl.tiles.sizes import PACKED_WINDOW, TILE
from ssdnumba.layout import ALIGNMENT
from ssdnumba.plan.operand import Operand

TOKEN_AXIS, CHANNEL_AXIS = 1, 3
# Strides are positive, so a packed map goes back by wrapping around: a window of these is 2**64 bytes.
STRIDE_LIMIT = 2**64 // PACKED_WINDOW
_BOX = (TILE, TILE, 1, 1, 1)


def tma_can_read(operand: Operand, dense_axis: int) -> bool:
    for axis, stride in enumerate(operand.byte_strides):
        if not 0 < stride < STRIDE_LIMIT and operand.shape[axis] > 1:
            return False
    return operand.is_vectorisable(dense_axis)


def tensor_map(operand: Operand | None, dense_axis: int = CHANNEL_AXIS, packed: bool = False) -> TensorMap:
    """Packed tensors are channel-fastest."""
    if operand is None:
        return NO_MAP
    batch, tokens, heads, channels = operand.shape
    per_batch, per_token, per_head, per_channel = [stride or ALIGNMENT for stride in operand.byte_strides]
    if packed:
        sizes = channels, PACKED_WINDOW, heads, tokens + 1, PACKED_WINDOW + 1
        strides = per_token, per_head, per_token, STRIDE_LIMIT - per_token
    elif dense_axis == CHANNEL_AXIS:
        sizes, strides = (channels, tokens, heads, 1, batch), (per_token, per_head, ALIGNMENT, per_batch)
    else:
        sizes, strides = (tokens, channels, heads, 1, batch), (per_channel, per_head, ALIGNMENT, per_batch)
    return TensorMap(operand.address, sizes, strides, _BOX)
