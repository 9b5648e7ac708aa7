"""Plans the step with a buffer, the flush, and a new buffer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ssdnumba.dsl.language import ELEMENTS
from ssdnumba.dsl.tiles.sizes import TILE, ceil_div
from ssdnumba.dtypes import FLOAT32, GPU_FLOATS, DType, would_round
from ssdnumba.errors import ArgumentError, ArgumentTypeError
from ssdnumba.layout import ALIGNMENT
from ssdnumba.ops.decode import cpu
from ssdnumba.ops.decode.kernels.config import PASS_COLUMNS, BufferedStep, BufferedStepArguments
from ssdnumba.ops.decode.plan.buffer import buffer_shape, parts_of, stored_of
from ssdnumba.ops.decode.spec import StepOptions
from ssdnumba.ops.scan.plan import dt_params_of
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.copies import clear, repacked
from ssdnumba.plan.operand import Operand, Operands, tensor_of
from ssdnumba.plan.operation import Call, Verdict, can_start_early, on_any_gpu
from ssdnumba.runtime.driver import Gpu
from ssdnumba.spec.op_spec import Results, Sizes
from ssdnumba.spec.options import read_dtype


def _per_head(name: str, operand: Operand, rank: int) -> Operand:
    """Frameworks spell one value for each head as a broadcast over its channels."""
    if any(operand.byte_strides[rank:]):
        raise ArgumentError(f"{name} has shape {operand.shape}; with a buffer, one value for each head is needed")
    return replace(operand, shape=operand.shape[:rank], strides=operand.strides[:rank])


def _with_tokens(operands: Operands, sizes: Sizes) -> Operands:
    """With a token axis, and with dt, A and dt_bias by head."""
    ranks = {"A": 1, "dt_bias": 1, "dt": 3 if "tokens" in sizes else 2}
    operands = operands | {
        name: _per_head(name, operands[name], rank) for name, rank in ranks.items() if name in operands
    }
    by_token = [name for name in ("x", "dt", "B", "C", "z", "out") if name in operands and "tokens" not in sizes]
    return operands | {name: operands[name].with_token_axis() for name in by_token}


def _check_tokens(operands: Operands) -> None:
    buffer, tokens = operands["buffer"], operands["x"].shape[1]
    if not 1 <= tokens <= buffer.shape[2]:
        raise ArgumentError(
            f"the step has {tokens} tokens; 1 to the buffer's max_tokens, {buffer.shape[2]}, are needed"
        )
    for name in ("x", "B"):
        if would_round(dtype := operands[name].dtype, buffer.dtype):
            raise ArgumentTypeError(f"{name} has dtype {dtype}, which a buffer of {buffer.dtype} would round")


def plan_buffered(builder: Builder, call: Call, are_drafts: bool = True) -> Verdict:
    """Without x it flushes. A later call may take drafts back."""
    operands, sizes, state = _with_tokens(call.operands, call.sizes), call.sizes, call.operands["state"]
    parts, buffer = parts_of(builder, operands, sizes.get("ngroups")), operands["buffer"]
    options = call.options if "x" in operands else StepOptions()
    if "x" in operands:
        _check_tokens(operands)
    if builder.on_cpu:
        stored = {f"stored_{name}": parts[name] for name in ("dt", "x", "B")} | {"header": parts["header"]}
        builder.call_on_host(cpu.buffered_step, operands | stored, options, are_drafts)
        return on_any_gpu(builder, call)
    (pool, nheads, headdim, dstate), tokens = state.shape, operands["x"].shape[1] if "x" in operands else 0
    C_dtype = buffer.dtype if operands.get("C", buffer).dtype == buffer.dtype else FLOAT32
    for name, dtype in {"x": buffer.dtype, "B": buffer.dtype, "C": C_dtype}.items() if tokens else ():
        if operands[name].dtype != dtype or not operands[name].is_vectorisable(3):
            operands[name] = repacked(builder, name, operands[name], dtype, axis=3)
    vectors = dstate * state.dtype.itemsize % ALIGNMENT == 0 and state.is_vectorisable(3)
    kernel = BufferedStep(
        ELEMENTS[state.dtype],
        vectors,
        ELEMENTS[buffer.dtype],
        ELEMENTS[C_dtype],
        dstate > PASS_COLUMNS,
        can_start_early(builder),
    )
    tensors = (tensor_of(operands.get(name)) for name in ("x", "B", "C", "D", "z", "out", "state_indices", "accepted"))
    arguments = BufferedStepArguments._make((
        tensor_of(state), stored_of(parts), *tensors, dt_params_of(operands, options),
        tokens, pool, nheads, nheads // buffer.shape[1], headdim, dstate, tokens * are_drafts,
    ))  # fmt: skip
    purpose = f"{tokens} tokens into the buffer" if tokens else "the buffer into the state"
    builder.launch(
        f"{purpose}, one head tile to a block", kernel, sizes["batch"] * nheads * ceil_div(headdim, TILE), arguments
    )
    return on_any_gpu(builder, call)


def new_buffer(gpu: Gpu | None, sizes: Sizes, dtypes: Mapping[str, DType], options: Any) -> Results:
    dtype = options.dtype if gpu is None else read_dtype("dtype", options.dtype, GPU_FLOATS)
    state = tuple(sizes[axis] for axis in ("pool", "nheads", "headdim", "dstate"))
    return {"buffer": (buffer_shape(state, options.ngroups, options.max_tokens, dtype), dtype)}


def plan_new_buffer(builder: Builder, call: Call) -> Verdict:
    clear(builder, "an empty buffer", call.operands["buffer"])
    return on_any_gpu(builder, call)
