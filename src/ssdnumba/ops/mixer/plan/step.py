"""Plans the mixer's decode step, and the flush of its buffer."""

from ssdnumba.errors import ArgumentError
from ssdnumba.ops.conv1d.plan import CONV1D_DRAFTS, CONV1D_STEP
from ssdnumba.ops.decode.plan import SSD_FLUSH, SSD_STEP, fits_one_launch, plan_layer_step, rollback_of
from ssdnumba.ops.mixer.plan.parts import Mixer, check_pools, parts_of, with_A, with_two_axes
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.catalogue import Model
from ssdnumba.plan.operation import Call, Verdict
from ssdnumba.spec.op_spec import Sizes


def plan_step(builder: Builder, call: Call, are_drafts: bool = True) -> Verdict:
    """With a buffer, the next call may take drafts back. One token that is no draft may go past the buffer."""
    check_pools(call.operands, "conv_state", "state")
    if "buffer" not in call.operands and call.sizes.get("tokens", 1) != 1:
        raise ArgumentError(f"zxbcdt has {call.sizes['tokens']} tokens in each row, so buffer is needed")
    may_be_plain = "buffer" not in call.operands or not (are_drafts or call.options.batch_invariant)
    if may_be_plain:
        call = with_two_axes(call, "zxbcdt", "out", "conv_weight")
    if may_be_plain and fits_one_launch(builder, call):
        return plan_layer_step(builder, call, *parts_of(call.operands["zxbcdt"], call.sizes))
    mixer = Mixer(builder, call)
    convolved = mixer.like(mixer.xBC)
    by_token = {"x": mixer.xBC, "out": convolved, "live": mixer.live}
    if "buffer" in call.operands:
        if "tokens" not in call.sizes:
            by_token = {name: operand and operand.with_token_axis() for name, operand in by_token.items()}
        rollback = rollback_of(builder, call.operands, call.sizes["ngroups"])
        CONV1D_DRAFTS.plan_into(builder, mixer.options, **mixer.convolution | by_token | rollback)
    else:
        given = mixer.convolution | by_token | mixer.named("state_indices", state="conv_state")
        CONV1D_STEP.plan_into(builder, mixer.options, **given)
    states = mixer.named("state", "state_indices", "buffer", "accepted")
    return mixer.scan_and_normalise(SSD_STEP, mixer.xBC_of(convolved) | states, are_drafts)


def plan_flush(builder: Builder, call: Call) -> Verdict:
    operands, options = with_A(builder, call), call.options._asdict()
    _, nheads, headdim, dstate = operands["state"].shape
    check_pools(operands, "conv_state", "state")
    rollback, channels = rollback_of(builder, operands), nheads * headdim + 2 * operands["buffer"].shape[1] * dstate
    if call.sizes["channels"] != channels:
        raise ArgumentError(
            f"conv_state has {call.sizes['channels']} channels, but buffer was made for {channels}; check its ngroups"
        )
    CONV1D_DRAFTS.plan_into(builder, options, **rollback)
    return SSD_FLUSH.plan_into(
        builder, options, **{name: each for name, each in operands.items() if name != "conv_state"}
    )


def step_sizes(model: Model) -> Sizes:
    """Of one token of one head."""
    channels = model.headdim + 2 * model.dstate
    return {"batch": 1, "nheads": 1, "channels": channels, "row": model.headdim + channels + 1} | model._asdict()
