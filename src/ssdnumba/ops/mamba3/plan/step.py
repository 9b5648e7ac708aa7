"""Plans `mamba3_step`."""

from ssdnumba.dsl.tiles.sizes import WARP, ceil_div, round_up
from ssdnumba.errors import ArgumentError
from ssdnumba.ops.mamba3 import cpu
from ssdnumba.ops.mamba3.kernels.config import Step, StepArguments
from ssdnumba.ops.mamba3.plan.records import dims_of, inputs_of, state_of
from ssdnumba.ops.mamba3.spec import parts_of
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.operand import common_vector, tensor_of
from ssdnumba.plan.operation import Call, Verdict, can_start_early, on_any_gpu


def plan_step(builder: Builder, call: Call) -> Verdict:
    operands = call.operands
    dims = dims_of(call.sizes)
    ssm = call.operands["state_ssm"]
    for name in parts_of("state"):
        if (rows := operands[name].shape[0]) != ssm.shape[0]:
            raise ArgumentError(
                f"{name} has {rows} rows and state_ssm has {ssm.shape[0]}; pools of one size are needed"
            )
    if builder.on_cpu:
        builder.call_on_host(cpu.step, operands)
        return on_any_gpu(builder, call)
    kernel = Step(common_vector([ssm], Step.columns.count, dims.dstate), can_start_early(builder))
    rows, lanes = kernel.rows.count, ceil_div(dims.dstate, kernel.columns.count)
    lane_bits = (min(WARP, max(rows, lanes)) - 1).bit_length()
    # The first two rows' threads each make a pair of k and q.
    threads = min(kernel.threads, round_up(max(2, ceil_div(dims.headdim, rows)) << lane_bits, WARP))
    log_decay, D, z, y, indices = (
        tensor_of(operands.get(name)) for name in ("log_decay", "D", "z", "out", "state_indices")
    )
    arguments = StepArguments(
        inputs_of(operands), dims, state_of(operands, "state"), log_decay, D, z, y, indices, ssm.shape[0], lane_bits
    )
    builder.launch("a block for each head of each row", kernel, call.sizes["batch"] * dims.nheads, arguments, threads)
    return on_any_gpu(builder, call)
