"""Plans the step that has the convolution and the norm in the same launch, for the mixer."""

from ssdnumba.dsl.language import ELEMENTS, F32
from ssdnumba.dsl.tiles.sizes import ceil_div
from ssdnumba.dsl.tiles.tensor import ABSENT, DtParams
from ssdnumba.dtypes import FLOAT32
from ssdnumba.ops.decode.kernels.config import PASS_COLUMNS, Convolution, LayerStep, LayerStepArguments, States, Stored
from ssdnumba.ops.decode.plan.buffer import parts_of, stored_of
from ssdnumba.ops.decode.plan.step import lane_bits_for, moves_in_vectors
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.operand import Operand, tensor_of
from ssdnumba.plan.operation import Call, Verdict, can_start_early, on_any_gpu
from ssdnumba.spec.op_spec import Sizes

_OF_ONE_DTYPE = "zxbcdt", "conv_state", "conv_weight", "conv_bias", "norm_weight", "buffer"
# Of a batch's states. Beyond that, the writes that a buffer spares take longer than its two more launches.
MOST_UNBUFFERED_BYTES = 16 << 20
_NO_BUFFER = Stored(ABSENT, ABSENT, ABSENT, ABSENT, 0)


def _groups_per_team(call: Call) -> float:
    """How many groups of B one group of the norm has."""
    size = call.options.group_size if "norm_weight" in call.operands else None
    return 1 if size is None else float(size * call.sizes["ngroups"] / call.sizes["inner"])


def _kernel(builder: Builder, call: Call) -> LayerStep:
    state, element = (ELEMENTS[call.operands[name].dtype] for name in ("state", "zxbcdt"))
    passes = ceil_div(call.sizes["dstate"], PASS_COLUMNS)
    return LayerStep(
        state, True, can_start_early(builder), element, call.sizes["width"], passes, "buffer" in call.operands
    )


def _workers_per_group(kernel: LayerStep, sizes: Sizes) -> int:
    lane_bits = lane_bits_for(kernel, min(sizes["dstate"], PASS_COLUMNS))
    return ceil_div(sizes["inner"] // sizes["ngroups"], (kernel.threads >> lane_bits) * kernel.rows)


def _is_faster(kernel: LayerStep, sizes: Sizes) -> bool:
    """Than three launches, whose step keeps more bytes in flight."""
    state_bytes: int = sizes["batch"] * sizes["inner"] * sizes["dstate"] * kernel.state.size
    if kernel.has_buffer and state_bytes > MOST_UNBUFFERED_BYTES:
        return False
    if kernel.state == F32 and kernel.passes == 1:
        return state_bytes <= 192 << 20
    return state_bytes <= 16 << 20 and (kernel.passes == 1 or kernel.state == F32)


def fits_one_launch(builder: Builder, call: Call) -> bool:
    """For a call of `mixer_step` with one token that is no draft."""
    operands, sizes = call.operands, call.sizes
    if builder.on_cpu:
        return False
    kernel, groups = _kernel(builder, call), _groups_per_team(call)
    return (
        len({operands[name].dtype for name in _OF_ONE_DTYPE if name in operands}) == 1
        and moves_in_vectors(operands["state"])
        and sizes["dstate"] <= kernel.most_columns
        and sizes["headdim"] % kernel.rows == 0
        and groups % 1 == 0
        and _workers_per_group(kernel, sizes) * groups <= kernel.threads
        and _is_faster(kernel, sizes)
    )


def plan_layer_step(builder: Builder, call: Call, z: Operand, xBC: Operand, dt: Operand) -> Verdict:
    operands, sizes, options = call.operands, call.sizes, call.options
    kernel = _kernel(builder, call)
    lane_bits = lane_bits_for(kernel, min(sizes["dstate"], PASS_COLUMNS))
    group_channels, groups_per_team = sizes["inner"] // sizes["ngroups"], int(_groups_per_team(call))
    workers_per_group = _workers_per_group(kernel, sizes)
    teams_per_row, workers = sizes["ngroups"] // groups_per_team, workers_per_group * groups_per_team
    teams = sizes["batch"] * teams_per_row
    conv_state, weight, bias, A, dt_bias, D, norm_weight, y = (
        tensor_of(operands.get(name))
        for name in ("conv_state", "conv_weight", "conv_bias", "A", "dt_bias", "D", "norm_weight", "out")
    )
    state, indices = tensor_of(operands["state"]), tensor_of(operands.get("state_indices"))
    silu = int(options.activation is not None)
    arguments = LayerStepArguments(
        States(state, indices, operands["state"].shape[0], sizes["headdim"], sizes["dstate"]),
        Convolution(conv_state, tensor_of(xBC), weight, bias, silu, operands["conv_state"].shape[2]),
        DtParams(tensor_of(dt), A, dt_bias, ABSENT, 1, *options.dt_limit),
        D, tensor_of(z), norm_weight, y,
        values=tensor_of(builder.scratch((sizes["batch"], sizes["inner"] // 2, 4), FLOAT32)),
        squares=tensor_of(builder.scratch((teams, workers, 4), FLOAT32)),
        eps=options.eps, share=1 / (groups_per_team * group_channels), A_is_log=int(options.A_is_log),
        norm_before_gate=int(options.norm_before_gate), lane_bits=lane_bits, ngroups=sizes["ngroups"],
        group_channels=group_channels, workers_per_group=workers_per_group, groups_per_team=groups_per_team,
        teams_per_row=teams_per_row, stored=stored_of(parts_of(builder, operands)) if kernel.has_buffer else _NO_BUFFER,
    )  # fmt: skip
    builder.launch(
        f"the convolution, the scan and the norm, in teams of {workers + 1}", kernel, teams * (workers + 1), arguments
    )
    return on_any_gpu(builder, call)
