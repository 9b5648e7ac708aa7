"""Plans `ssd_step`."""

from ssdnumba.dsl.language import ELEMENTS
from ssdnumba.dsl.tiles.sizes import WARP, ceil_div
from ssdnumba.errors import ArgumentError
from ssdnumba.layout import ALIGNMENT
from ssdnumba.ops.decode.cpu import step
from ssdnumba.ops.decode.kernels.config import Decode, DecodeArguments, DecodeWithDecay
from ssdnumba.ops.decode.plan.buffered_step import plan_buffered
from ssdnumba.ops.scan.plan import choose_backend, dt_params_of
from ssdnumba.plan.builder import Builder, check_countable
from ssdnumba.plan.operand import Operand, tensor_of
from ssdnumba.plan.operation import Call, Verdict, can_start_early


def moves_in_vectors(state: Operand) -> bool:
    return state.shape[3] * state.dtype.itemsize % ALIGNMENT == 0 and state.is_vectorisable(3)


def lane_bits_for(kernel: Decode, columns: int) -> int:
    return (min(WARP, max(kernel.rows, ceil_div(columns, kernel.width.count))) - 1).bit_length()


def plan_step(builder: Builder, call: Call, are_drafts: bool = True) -> Verdict:
    operands, state, verdict = call.operands, call.operands["state"], choose_backend(builder, call)
    if "buffer" in operands:
        return plan_buffered(builder, call, are_drafts)._replace(backend=verdict.backend)
    if "tokens" in call.sizes:
        raise ArgumentError("the step has a token axis, so buffer is needed")
    if builder.on_cpu:
        builder.call_on_host(step, operands, call.options)
        return verdict
    (batch, nheads, headdim), (_, ngroups, dstate) = operands["x"].shape, operands["B"].shape
    dt_params = dt_params_of(operands, call.options)
    vectors = moves_in_vectors(state) and dt_params.A.strides[2] == 0
    variant = DecodeWithDecay if "log_decay" in operands else Decode
    kernel = variant(ELEMENTS[state.dtype], vectors, starts_early=can_start_early(builder))
    bc_in_pairs = vectors and all(
        bc.dtype.itemsize == 2 and bc.is_vectorisable(2, 4) for bc in (operands["B"], operands["C"])
    )
    lane_bits = lane_bits_for(kernel, dstate)
    warps_per_head = ceil_div(headdim, (WARP >> lane_bits) * kernel.rows)
    warps = batch * nheads * warps_per_head
    check_countable(warps, "warps")
    x, B, C, D, z, y, indices = (
        tensor_of(operands.get(name)) for name in ("x", "B", "C", "D", "z", "out", "state_indices")
    )
    arguments = DecodeArguments(
        tensor_of(state), x, B, C, D, z, y, indices, dt_params, state.shape[0], nheads,
        nheads // ngroups, headdim, dstate,
        int(bc_in_pairs), lane_bits, warps_per_head, warps,
    )  # fmt: skip
    purpose = "16 bytes of state at a time" if vectors else "one value of state at a time"
    builder.launch(purpose, kernel, ceil_div(warps, kernel.threads // WARP), arguments)
    return verdict._replace(reason="the step is the same on every GPU")
