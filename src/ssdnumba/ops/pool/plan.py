"""Composes a pool's calls from the mixer's.

Each first empties the buffer of the rows that it uses, on the device, so it is right after any earlier call or replay.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ssdnumba.dsl.tiles.sizes import ceil_div
from ssdnumba.dtypes import CPU_FLOATS, FLOAT32, GPU_FLOATS, INT32, DType, would_round
from ssdnumba.errors import ArgumentTypeError
from ssdnumba.ops.conv1d.plan import CONV1D_DRAFTS
from ssdnumba.ops.decode.plan import SSD_FLUSH, buffer_shape, plan_acceptance, plan_emptying, rollback_of
from ssdnumba.ops.mixer.plan import MIXER, MIXER_STEP, step_sizes, with_A
from ssdnumba.ops.pool import cpu, spec
from ssdnumba.ops.pool.kernels.config import CopyRows, CopyRowsArguments, Rows
from ssdnumba.plan.builder import Builder, check_countable
from ssdnumba.plan.catalogue import Example, Model, example
from ssdnumba.plan.copies import clear
from ssdnumba.plan.operand import Operand, Operands, tensor_of
from ssdnumba.plan.operation import Call, Operation, Verdict, on_any_gpu
from ssdnumba.runtime.driver import Gpu
from ssdnumba.spec.common import BUFFER
from ssdnumba.spec.op_spec import Results, Sizes
from ssdnumba.spec.options import read_dtype


def _own_tensors(gpu: Gpu | None, sizes: Sizes, dtypes: Mapping[str, DType], options: Any) -> Results:
    floats = CPU_FLOATS if gpu is None else GPU_FLOATS
    dtype = read_dtype("dtype", options.dtype or dtypes["conv_weight"], floats)
    states = options.rows, sizes["nheads"], sizes["headdim"], sizes["dstate"]
    return {
        "conv_states": ((options.rows, sizes["width"] - 1, sizes["channels"]), dtype),
        "states": (states, read_dtype("state_dtype", options.state_dtype, floats)),
        "buffer": (buffer_shape(states, options.ngroups, options.max_tokens, dtype), dtype),
    }


def plan_new(builder: Builder, call: Call) -> Verdict:
    for name in builder.results:
        clear(builder, f"zeros for {name}", call.operands[name])
    return on_any_gpu(builder, call)


def _for_the_mixer(operands: Operands) -> Operands:
    """With the pool's states under its names, and with its axes."""
    renamed = dict(operands)
    renamed["conv_state"], renamed["state"] = renamed.pop("conv_states").permuted(0, 2, 1), renamed.pop("states")
    return renamed


def _check_dtype(operands: Operands) -> None:
    """Or a result would depend on whether its tokens pass through the buffer."""
    given, dtype = operands["zxbcdt"].dtype, operands["buffer"].dtype
    if would_round(given, dtype):
        raise ArgumentTypeError(
            f"zxbcdt has dtype {given}, which a pool of {dtype} would round; give the pool that dtype"
        )


def _empty_buffer(builder: Builder, operands: Operands, *kept: str, dropped: str = "") -> None:
    """The rows of the indices `kept` then hold their true states. Those of `dropped` are about to be overwritten."""
    pool = {"state": operands["states"], "buffer": operands["buffer"]}
    with builder.scope():
        lists = [operands[name] for name in kept if name in operands]
        to_fold = plan_emptying(builder, pool, lists, operands.get(dropped))
        if to_fold.size:
            SSD_FLUSH.plan_into(builder, {}, **pool, A=operands["A"], state_indices=to_fold)


def plan_prefill(builder: Builder, call: Call) -> Verdict:
    _check_dtype(call.operands)
    operands = with_A(builder, call)
    # A checkpoint's row is kept, since a sequence that is padding saves nothing there.
    _empty_buffer(builder, operands, "initial_state_indices", "checkpoint_indices", dropped="state_indices")
    given = _for_the_mixer(operands)
    del given["buffer"]
    for name in ("conv_state", "state"):
        given[f"final_{name}"] = given.pop(name)
        if "initial_state_indices" in given:
            given[f"initial_{name}"] = given[f"final_{name}"]
    return MIXER.plan_into(builder, call.options._asdict() | {"A_is_log": False}, **given)


def plan_step(builder: Builder, call: Call) -> Verdict:
    _check_dtype(call.operands)
    are_drafts = "tokens" in call.sizes
    return MIXER_STEP.plan_into(builder, call.options._asdict(), are_drafts, **_for_the_mixer(call.operands))


def plan_accept(builder: Builder, call: Call) -> Verdict:
    operands = _for_the_mixer(call.operands)
    CONV1D_DRAFTS.plan_into(builder, {}, **rollback_of(builder, operands))
    plan_acceptance(builder, operands)
    return on_any_gpu(builder, call)


def _with_four_axes(states: Operand) -> Operand:
    return states if len(states.shape) == 4 else states.with_token_axis()


def _copy_rows(builder: Builder, source: Operand, target: Operand, **indices: Operand) -> None:
    """The indices are any of `from_rows`, `rows` and `only_where`."""
    if builder.on_cpu:
        builder.call_on_host(cpu.copy_rows, {"source": source, "target": target} | indices)
        return
    source, target = _with_four_axes(source), _with_four_axes(target)
    check_countable(size := math.prod(source.shape[1:]), "values in a state")
    blocks_each = ceil_div(size, CopyRows.threads * CopyRows.values.count)
    arguments = CopyRowsArguments(
        Rows(tensor_of(source), tensor_of(indices.get("from_rows")), source.shape[0]),
        Rows(tensor_of(target), tensor_of(indices.get("rows")), target.shape[0]),
        tensor_of(indices.get("only_where")), size, (source.shape[2], source.shape[3]), blocks_each,
    )  # fmt: skip
    builder.launch("copy of rows", CopyRows(), next(iter(indices.values())).size * blocks_each, arguments)


def plan_copy(builder: Builder, call: Call) -> Verdict:
    """Through the workspace, so that a row may be both read and written."""
    operands = with_A(builder, call)
    from_rows, rows = operands["initial_state_indices"], operands["state_indices"]
    _empty_buffer(builder, operands, "initial_state_indices", "state_indices")
    for pool in operands["conv_states"], operands["states"]:
        with builder.scope():
            copies = builder.scratch((rows.size, *pool.shape[1:]), pool.dtype)
            _copy_rows(builder, pool, copies, from_rows=from_rows)
            _copy_rows(builder, copies, pool, rows=rows, only_where=from_rows)
    return on_any_gpu(builder, call)


def plan_read(builder: Builder, call: Call) -> Verdict:
    operands = with_A(builder, call)
    rows = operands["state_indices"]
    _empty_buffer(builder, operands, "state_indices")
    _copy_rows(builder, operands["conv_states"], operands["conv_state"].permuted(0, 2, 1), from_rows=rows)
    _copy_rows(builder, operands["states"], operands["state"], from_rows=rows)
    return on_any_gpu(builder, call)


def plan_write(builder: Builder, call: Call) -> Verdict:
    operands, length = call.operands, call.sizes["length"]
    rows, (_, newest) = operands["state_indices"], operands["conv_state"].split(call.sizes["inputs"] - length, length)
    _empty_buffer(builder, operands, dropped="state_indices")
    _copy_rows(builder, newest.permuted(0, 2, 1), operands["conv_states"], rows=rows)
    _copy_rows(builder, operands["state"], operands["states"], rows=rows)
    return on_any_gpu(builder, call)


NEW = Operation(spec.NEW, plan_new, keeps=_own_tensors)
PREFILL = Operation(spec.PREFILL, plan_prefill)
STEP = Operation(spec.STEP, plan_step)
ACCEPT = Operation(spec.ACCEPT, plan_accept)
COPY = Operation(spec.COPY, plan_copy)
READ = Operation(spec.READ, plan_read)
WRITE = Operation(spec.WRITE, plan_write)


def example_sizes(model: Model) -> Sizes:
    buffer = buffer_shape((1, 1, model.headdim, model.dstate), 1, 1, model.dtype)
    of_buffer = dict(zip(BUFFER.axes.split(), buffer, strict=True))
    return step_sizes(model) | {"pool": 1, "length": model.width - 1} | of_buffer


def pool_examples(model: Model) -> Iterator[Example]:
    for operation, state in itertools.product((STEP, ACCEPT, COPY), (model.dtype, FLOAT32)):
        dtypes = dict.fromkeys(operation.spec.indices, INT32) | {"states": state}
        yield example(operation, example_sizes(model), model.dtype, dtypes, headdim=model.headdim)
