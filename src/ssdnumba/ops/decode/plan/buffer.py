"""The layout of a step buffer. Its shape gives the groups and `max_tokens`, and each row is a run of bytes.

| Part | For each | Holds |
|---|---|---|
| header | head tile | the tokens in the buffer, how many of the last are drafts, and where B's ring starts |
| dt, x | head tile | the tokens' values, dt after its softplus |
| B | group | a ring, so that one head may append while the others still fold the old tokens |
| undo | channel | for the mixer: the inputs that the last step pushed out of the convolution's state |

Each head tile has a header of its own, so no block reads what another writes.
"""

import math
from dataclasses import replace

from ssdnumba.dsl.tiles.sizes import TILE, ceil_div, round_up
from ssdnumba.dtypes import INT32, DType, accumulation_dtype
from ssdnumba.errors import ArgumentError, ArgumentTypeError
from ssdnumba.layout import dense_strides
from ssdnumba.ops.decode import cpu
from ssdnumba.ops.decode.kernels.config import Stored
from ssdnumba.ops.decode.spec import CAPACITY, MAX_TOKENS
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.operand import Operand, Operands, tensor_of
from ssdnumba.spec.op_spec import Shape

_Parts = dict[str, tuple[Shape, DType]]


def _parts(state: Shape, ngroups: int, max_tokens: int, dtype: DType) -> _Parts:
    (_, nheads, headdim, dstate), wide = state, accumulation_dtype(dtype)
    head_tiles = ceil_div(headdim, TILE)
    return {
        "header": ((nheads, head_tiles, 4), INT32),
        "dt": ((nheads, head_tiles, CAPACITY), wide),
        "x": ((nheads, CAPACITY, round_up(headdim, 8)), dtype),
        "B": ((ngroups, CAPACITY + max_tokens, round_up(dstate, 8)), dtype),
        "undo": ((max_tokens, nheads * headdim + 2 * ngroups * dstate), wide),
    }


def _bytes_of(shape: Shape, dtype: DType) -> int:
    return round_up(math.prod(shape) * dtype.itemsize, 128)


def buffer_shape(state: Shape, ngroups: int, max_tokens: int, dtype: DType) -> Shape:
    if max_tokens > MAX_TOKENS:
        raise ArgumentError(f"max_tokens is {max_tokens}; at most {MAX_TOKENS} is needed")
    size = sum(_bytes_of(*part) for part in _parts(state, ngroups, max_tokens, dtype).values())
    return state[0], ngroups, max_tokens, round_up(ceil_div(size, ngroups * max_tokens), 128) // dtype.itemsize


def parts_of(builder: Builder, operands: Operands, ngroups: int | None = None) -> Operands:
    """Each with the rows as its first axis. Raises for a buffer that was not made for this pool.

    On the CPU the plan then checks the buffer's counts, so call this before planning any write.
    """
    buffer, state = operands["buffer"], operands["state"]
    rows, groups, max_tokens, _ = buffer.shape
    is_possible = (
        groups > 0 and 0 < max_tokens <= MAX_TOKENS and state.shape[1] % groups == 0 and ngroups in (None, groups)
    )
    if not is_possible or buffer.shape != buffer_shape(state.shape, groups, max_tokens, buffer.dtype):
        with_groups = f" and ngroups={ngroups}" if ngroups else ""
        raise ArgumentError(
            f"buffer does not fit a state of shape {state.shape}{with_groups}; make it with step_buffer"
        )
    if rows and not (buffer.indexed(0).is_dense and buffer.is_vectorisable(3)):
        raise ArgumentError(f"buffer has strides {buffer.strides}; rows as step_buffer made them are needed")
    parts, offset = {}, 0
    for name, (shape, dtype) in _parts(state.shape, groups, max_tokens, buffer.dtype).items():
        strides = buffer.byte_strides[0] // dtype.itemsize, *dense_strides(shape)
        parts[name] = Operand(buffer.address.moved(offset), (rows, *shape), strides, dtype)
        offset += _bytes_of(shape, dtype)
    if builder.on_cpu:
        indices = {name: operands[name] for name in ("state_indices", "accepted") if name in operands}
        builder.call_on_host(cpu.check_counts, indices | {"header": parts["header"]}, max_tokens)
    return parts


def stored_of(parts: Operands) -> Stored:
    header, dt, x, B = (tensor_of(parts[name]) for name in ("header", "dt", "x", "B"))
    return Stored(header, dt, x, B, max_tokens=parts["undo"].shape[1])


def rollback_of(builder: Builder, operands: Operands, ngroups: int | None = None) -> Operands:
    """With which the mixer's convolution takes tokens back. It must come before what changes the buffer's counts."""
    parts, buffer, conv_state = parts_of(builder, operands, ngroups), operands["buffer"], operands["conv_state"]
    header, undo = parts["header"], parts["undo"]
    if conv_state.dtype.itemsize > undo.dtype.itemsize:
        raise ArgumentTypeError(
            f"conv_state has dtype {conv_state.dtype}, which a buffer of {buffer.dtype} would round"
        )
    strides = undo.byte_strides[0] // conv_state.dtype.itemsize, *undo.strides[1:]
    return {name: operands[name] for name in ("state_indices", "accepted") if name in operands} | {
        "state": conv_state,
        "pending": Operand(header.address.moved(INT32.itemsize), header.shape[:1], header.strides[:1], INT32),
        "undo": replace(undo, strides=strides, dtype=conv_state.dtype),
    }
