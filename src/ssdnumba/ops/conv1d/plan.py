"""Plans the convolution.

Another planner may add the operand `live`, which gets 0 for each token of padding. On a GPU it may leave out `out`, to
get only the states.
"""

import itertools
from collections.abc import Iterator

from ssdnumba.dsl.tiles.sizes import WARP, ceil_div, round_up
from ssdnumba.dsl.tiles.tensor import ABSENT
from ssdnumba.dtypes import FLOAT32, INT32
from ssdnumba.ops.conv1d import cpu, spec
from ssdnumba.ops.conv1d.kernels.config import (
    BackwardArguments,
    Conv,
    ConvBackward,
    ConvDrafts,
    ConvForward,
    ConvInputs,
    ConvStep,
    DraftsArguments,
    ForwardArguments,
    StepArguments,
)
from ssdnumba.plan.builder import Builder, check_countable
from ssdnumba.plan.catalogue import Example, Model, example, misaligned, time_fastest
from ssdnumba.plan.copies import repacked
from ssdnumba.plan.documents import with_marks
from ssdnumba.plan.operand import Operand, Operands, common_vector, tensor_of
from ssdnumba.plan.operation import Call, Operation, Verdict, can_start_early, on_any_gpu
from ssdnumba.plan.row_sums import add_rows
from ssdnumba.plan.sequences import most_pieces, sequences_of

VECTOR = 4  # channels to a lane. Each takes about 16 registers, so more would leave fewer loads in flight
SHORTEST_RUN, LONGEST_RUN = 16, 1024
FORWARD_RUN = 32  # short runs keep the blocks that run together in one region of memory


def _by_channel(builder: Builder, operands: Operands, name: str) -> Operand:
    """Lanes run along the channels, so a time-fastest tensor would use 2 of each 32 bytes that they read."""
    operand = operands[name]
    per_token, per_channel = operand.byte_strides[1:]
    if 0 < abs(per_token) < abs(per_channel) and operand.size:
        return repacked(builder, name, operand, operand.dtype, axis=2)
    return operand


def _run_length(builder: Builder, kernel: Conv, x: Operand) -> int:
    batch, seqlen, channels = x.shape
    warps_per_token = batch * ceil_div(channels, WARP * kernel.vector.count)
    # One wave of warps: each run pays for a window, and in the backward for a share of the weights' gradient.
    warps = builder.gpu.multiprocessors * kernel.blocks_per_sm * kernel.threads // WARP
    runs_in_a_row = max(1, warps // max(1, warps_per_token))
    length = max(SHORTEST_RUN, round_up(ceil_div(seqlen, runs_in_a_row), kernel.batch))
    return length if length <= LONGEST_RUN else LONGEST_RUN // 2  # several waves, whose last is then short


def _inputs(call: Call, operands: Operands, x: Operand, kernel: Conv, length: int) -> ConvInputs:
    sizes, (batch, seqlen, channels) = call.sizes, x.shape
    warps_per_run = ceil_div(channels, WARP * kernel.vector.count)
    packed_sequences = sizes["nseqs"] if "cu_seqlens" in operands else None
    runs = most_pieces(length, batch, seqlen, packed_sequences) or batch  # a row of no tokens has states too
    check_countable(runs * warps_per_run, "warps")
    weight, bias, initial, marks, mask = (
        tensor_of(operands.get(name)) for name in ("weight", "bias", "initial_state", "marks", "mask")
    )
    parameters = [operands[name] for name in ("weight", "bias") if name in operands]
    are_vectors = all(each.dtype == x.dtype and each.is_dense and not each.misalignment for each in parameters)
    return ConvInputs(
        tensor_of(x), weight, bias, initial, marks, mask, sequences_of(operands, sizes["nseqs"], seqlen),
        int(are_vectors), int(call.options.activation is not None), channels, sizes["initial_length"],
        sizes["final_length"], length, runs, warps_per_run,
    )  # fmt: skip


def _launch(builder: Builder, kernel: Conv, arguments: ForwardArguments | BackwardArguments) -> None:
    inputs = arguments.inputs
    purpose = f"{inputs.channels} channels in runs of {inputs.run_length} tokens, {kernel.vector.count} to a thread"
    if isinstance(arguments, ForwardArguments) and arguments.y is ABSENT:
        purpose = f"the states of {inputs.channels} channels"
    builder.launch(purpose, kernel, ceil_div(inputs.runs * inputs.warps_per_run, kernel.threads // WARP), arguments)


def plan_forward(builder: Builder, call: Call) -> Verdict:
    operands = with_marks(builder, call.operands)
    if builder.on_cpu:
        builder.call_on_host(cpu.forward, operands, call.options.activation is not None)
        return on_any_gpu(builder, call)
    x, is_plain = _by_channel(builder, operands, "x"), not operands.keys() & {"marks", "mask"}
    vector = common_vector((x, operands.get("out", x)), VECTOR, x.shape[2])
    kernel = ConvForward(vector, call.sizes["width"], is_plain, can_start_early(builder))
    tensors = (
        tensor_of(operands.get(name))
        for name in ("out", "final_state", "live", "checkpoint_offsets", "checkpoint_indices")
    )
    length = min(FORWARD_RUN, _run_length(builder, kernel, x)) if "out" in operands else max(1, x.shape[1])
    _launch(builder, kernel, ForwardArguments(_inputs(call, operands, x, kernel, length), *tensors))
    return on_any_gpu(builder, call)


def plan_backward(builder: Builder, call: Call) -> Verdict:
    operands = with_marks(builder, call.operands)
    if builder.on_cpu:
        builder.call_on_host(cpu.backward, operands, call.options.activation is not None)
        return on_any_gpu(builder, call)
    x, dy = _by_channel(builder, operands, "x"), _by_channel(builder, operands, "dy")
    is_plain = not operands.keys() & {"marks", "mask", "initial_state", "dfinal_state"}
    kernel = ConvBackward(common_vector((x, dy, operands["dx"]), VECTOR, x.shape[2]), call.sizes["width"], is_plain)
    inputs = _inputs(call, operands, x, kernel, _run_length(builder, kernel, x))
    dweight = builder.scratch((inputs.runs, *operands["weight"].shape), FLOAT32)
    dbias = builder.scratch((inputs.runs, inputs.channels), FLOAT32)
    tensors = dy, operands.get("dfinal_state"), operands["dx"], operands.get("dinitial_state"), dweight, dbias
    _launch(builder, kernel, BackwardArguments(inputs, *map(tensor_of, tensors)))
    add_rows(builder, {"dweight": dweight} | ({"dbias": dbias} if "bias" in operands else {}), operands, inputs.runs)
    return on_any_gpu(builder, call)


def _step_arguments(operands: Operands, silu: bool) -> StepArguments:
    names, (pool, channels, length) = (
        ("state", "x", "weight", "bias", "out", "live", "state_indices"),
        operands["state"].shape,
    )
    return StepArguments._make((*(tensor_of(operands.get(name)) for name in names), pool, int(silu), channels, length))


def plan_step(builder: Builder, call: Call) -> Verdict:
    operands, silu = call.operands, call.options.activation is not None
    if builder.on_cpu:
        builder.call_on_host(cpu.step, operands, silu)
        return on_any_gpu(builder, call)
    kernel = ConvStep(call.sizes["width"], can_start_early(builder))
    blocks = call.sizes["batch"] * ceil_div(call.sizes["channels"], kernel.threads)
    builder.launch("one channel to a thread", kernel, blocks, _step_arguments(operands, silu))
    return on_any_gpu(builder, call)


def plan_drafts(builder: Builder, call: Call) -> Verdict:
    """Without x it only takes back the rejected tokens."""
    operands, silu = call.operands, call.options.activation is not None
    if builder.on_cpu:
        builder.call_on_host(cpu.drafts, operands, silu)
        return on_any_gpu(builder, call)
    kernel, sizes = ConvDrafts(call.sizes.get("width", 2), can_start_early(builder)), call.sizes
    undo, pending, accepted = (tensor_of(operands.get(name)) for name in ("undo", "pending", "accepted"))
    arguments = DraftsArguments(
        _step_arguments(operands, silu), sizes.get("drafts", 0), undo, pending, accepted, sizes["max_tokens"]
    )
    blocks = sizes["batch"] * ceil_div(sizes["channels"], kernel.threads)
    builder.launch("rejected tokens taken back, one channel to a thread", kernel, blocks, arguments)
    return on_any_gpu(builder, call)


CONV1D_BACKWARD = Operation(spec.BACKWARD, plan_backward)
CONV1D = Operation(spec.FORWARD, plan_forward, CONV1D_BACKWARD)
CONV1D_STEP = Operation(spec.STEP, plan_step)
CONV1D_DRAFTS = Operation(spec.DRAFTS, plan_drafts)


def conv1d_examples(model: Model) -> Iterator[Example]:
    sizes = {"batch": 1, "seqlen": 8, "channels": 8, "width": model.width, "length": model.width}
    yield example(CONV1D_STEP, sizes, model.dtype)
    drafts = sizes | {"pool": 1, "max_tokens": 1}
    yield from (
        example(CONV1D_DRAFTS, drafts, model.dtype, {"pending": INT32} | more) for more in ({}, {"weight": FLOAT32})
    )
    yield time_fastest(example(CONV1D, sizes, model.dtype), "x")
    for operation, marks in itertools.product((CONV1D, *[CONV1D_BACKWARD] * model.backward), ({}, {"mask": FLOAT32})):
        yield from (call := example(operation, sizes, model.dtype, marks), misaligned(call))
