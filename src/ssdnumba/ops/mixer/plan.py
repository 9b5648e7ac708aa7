"""Composes the mixer from the plans of the convolution, the scan and the norm, on any device."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from ssdnumba.dsl.tiles.sizes import ceil_div
from ssdnumba.dtypes import FLOAT32, FLOAT64, DType
from ssdnumba.errors import ArgumentError
from ssdnumba.ops.conv1d.plan import CONV1D, CONV1D_BACKWARD, CONV1D_DRAFTS, CONV1D_STEP
from ssdnumba.ops.decode.plan import SSD_FLUSH, SSD_STEP, fits_one_launch, plan_layer_step, rollback_of
from ssdnumba.ops.mixer import cpu, spec
from ssdnumba.ops.mixer.kernels.config import Rates, RatesArguments
from ssdnumba.ops.rmsnorm.plan import RMSNORM, RMSNORM_BACKWARD
from ssdnumba.ops.scan.plan import SSD, SSD_BACKWARD, kept_states
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.catalogue import Example, Model, example, misaligned
from ssdnumba.plan.documents import with_marks
from ssdnumba.plan.operand import Operand, Operands, tensor_of
from ssdnumba.plan.operation import Call, Operation, Verdict, can_start_early
from ssdnumba.runtime.driver import Gpu
from ssdnumba.spec.op_spec import Results, Sizes

Given = dict[str, Operand | None]


def _rates(builder: Builder, A_log: Operand, out: Operand, **factor: Operand) -> None:
    if builder.on_cpu:
        builder.call_on_host(cpu.rates, {"A_log": A_log, "out": out} | factor)
        return
    arguments = RatesArguments(tensor_of(A_log), tensor_of(factor.get("factor")), tensor_of(out), A_log.size)
    purpose = "the gradient of A_log" if factor else "A from A_log"
    builder.launch(purpose, Rates(can_start_early(builder)), ceil_div(A_log.size, Rates.threads), arguments)


def with_A(builder: Builder, call: Call) -> Operands:
    """In place of `A_log`."""
    if not call.options.A_is_log:
        return call.operands
    A_log = call.operands["A"]
    A = builder.scratch(A_log.shape, FLOAT64 if builder.on_cpu else FLOAT32)
    _rates(builder, A_log, A)
    return call.operands | {"A": A}


def _with_two_axes(call: Call, *names: str) -> Call:
    """For tensors that may have an axis of 1 in the middle."""
    longer = [name for name in names if name in call.operands and len(call.operands[name].shape) == 3]
    return call._replace(operands=call.operands | {name: call.operands[name].without_axis(1) for name in longer})


def _parts_of(row: Operand, sizes: Sizes) -> list[Operand]:
    return row.split(sizes["inner"], sizes["channels"], sizes["nheads"])


class _Mixer:
    """The projection's parts, and what the three operations are told alike."""

    def __init__(self, builder: Builder, call: Call) -> None:
        self.builder, self.sizes = builder, call.sizes
        self.operands = with_marks(builder, with_A(builder, _with_two_axes(call, "conv_weight", "dconv_weight")))
        self.z, self.xBC, self.dt = _parts_of(call.operands["zxbcdt"], call.sizes)
        group_size = call.options.group_size or call.sizes["inner"] // call.sizes["ngroups"]
        self.options = call.options._asdict() | {"dt_softplus": True, "group_size": group_size}
        # The convolution finds the padding, so that the norm does not read its z.
        has_padding = self.operands.keys() & {"cu_seqlens", "state_indices", "marks"}
        self.live = builder.scratch(self.z.shape[:-1], FLOAT32) if has_padding else None
        self.convolved = self.like(self.xBC)
        self.saved_y = saved if (saved := call.operands.get("saved_y")) and saved.size else None

    def named(self, *same: str, **renamed: str) -> Given:
        """Our operands, by a part's names for them."""
        return {
            theirs: self.operands.get(ours) for theirs, ours in (dict(zip(same, same, strict=True)) | renamed).items()
        }

    def like(self, operand: Operand) -> Operand:
        return self.builder.scratch(operand.shape, operand.dtype)

    def by_head(self, operand: Operand) -> Operand:
        return operand.unflattened(self.sizes["nheads"], self.sizes["headdim"])

    def xBC_of(self, channels: Operand, prefix: str = "") -> Given:
        groups = self.sizes["ngroups"], self.sizes["dstate"]
        x, B, C = channels.split(self.sizes["inner"], math.prod(groups), math.prod(groups))
        return {
            f"{prefix}x": self.by_head(x),
            f"{prefix}B": B.unflattened(*groups),
            f"{prefix}C": C.unflattened(*groups),
        }

    @property
    def convolution(self) -> Given:
        given = self.named(
            "cu_seqlens", "marks", "mask", weight="conv_weight", bias="conv_bias", initial_state="initial_conv_state"
        )
        return given | {"x": self.xBC}

    @property
    def scan(self) -> Given:
        given = self.named(
            "A", "D", "dt_bias", "initial_state", "cu_seqlens", "marks", "document_starts", "saved_states"
        )
        return given | self.xBC_of(self.convolved) | {"dt": self.dt}

    def scan_and_normalise(self, scan: Operation, states: Given, *more: Any) -> Verdict:
        out, weight = self.operands["out"], self.operands.get("norm_weight")
        if weight is None:
            return scan.plan_into(
                self.builder, self.options, *more, **self.scan | states, z=self.by_head(self.z), out=self.by_head(out)
            )
        y = self.saved_y or self.like(out)
        verdict = scan.plan_into(self.builder, self.options, *more, **self.scan | states, out=self.by_head(y))
        RMSNORM.plan_into(self.builder, self.options, x=y, z=self.z, weight=weight, live=self.live, out=out)
        return verdict


def _check_pools(operands: Operands, first: str, second: str) -> None:
    """One index serves both, and on the GPU a row past either pool would count as padding in only one."""
    pools = [operands[name].shape[0] for name in (first, second) if name in operands]
    if "state_indices" in operands and len(set(pools)) > 1:
        raise ArgumentError(f"{first} has {pools[0]} rows and {second} has {pools[1]}; pools of one size are needed")


def plan_forward(builder: Builder, call: Call) -> Verdict:
    mixer = _Mixer(builder, call)
    _check_pools(call.operands, "final_conv_state", "final_state")
    rows = mixer.named("state_indices", "initial_state_indices", "checkpoint_offsets", "checkpoint_indices")
    given = mixer.convolution | rows | mixer.named(final_state="final_conv_state")
    CONV1D.plan_into(builder, mixer.options, **given, out=mixer.convolved, live=mixer.live)
    return mixer.scan_and_normalise(SSD, rows | mixer.named("final_state"))


def plan_step(builder: Builder, call: Call, are_drafts: bool = True) -> Verdict:
    """With a buffer, the next call may take drafts back. One token that is no draft may go past the buffer."""
    _check_pools(call.operands, "conv_state", "state")
    if "buffer" not in call.operands and call.sizes.get("tokens", 1) != 1:
        raise ArgumentError(f"zxbcdt has {call.sizes['tokens']} tokens in each row, so buffer is needed")
    may_be_plain = "buffer" not in call.operands or not (are_drafts or call.options.batch_invariant)
    if may_be_plain:
        call = _with_two_axes(call, "zxbcdt", "out", "conv_weight")
    if may_be_plain and fits_one_launch(builder, call):
        return plan_layer_step(builder, call, *_parts_of(call.operands["zxbcdt"], call.sizes))
    mixer = _Mixer(builder, call)
    by_token = {"x": mixer.xBC, "out": mixer.convolved, "live": mixer.live}
    if "buffer" in call.operands:
        if "tokens" not in call.sizes:
            by_token = {name: operand and operand.with_token_axis() for name, operand in by_token.items()}
        rollback = rollback_of(builder, call.operands, call.sizes["ngroups"])
        CONV1D_DRAFTS.plan_into(builder, mixer.options, **mixer.convolution | by_token | rollback)
    else:
        given = mixer.convolution | by_token | mixer.named("state_indices", state="conv_state")
        CONV1D_STEP.plan_into(builder, mixer.options, **given)
    return mixer.scan_and_normalise(SSD_STEP, mixer.named("state", "state_indices", "buffer", "accepted"), are_drafts)


def plan_flush(builder: Builder, call: Call) -> Verdict:
    operands, options = with_A(builder, call), call.options._asdict()
    _, nheads, headdim, dstate = operands["state"].shape
    _check_pools(operands, "conv_state", "state")
    rollback, channels = rollback_of(builder, operands), nheads * headdim + 2 * operands["buffer"].shape[1] * dstate
    if call.sizes["channels"] != channels:
        raise ArgumentError(
            f"conv_state has {call.sizes['channels']} channels, but buffer was made for {channels}; check its ngroups"
        )
    CONV1D_DRAFTS.plan_into(builder, options, **rollback)
    return SSD_FLUSH.plan_into(
        builder, options, **{name: each for name, each in operands.items() if name != "conv_state"}
    )


def plan_backward(builder: Builder, call: Call) -> Verdict:
    """It recomputes the convolution and y. Each part writes its gradient straight into the projection's layout."""
    mixer = _Mixer(builder, call)
    dz, dxBC, ddt = _parts_of(call.operands["dzxbcdt"], call.sizes)
    CONV1D.plan_into(builder, mixer.options, **mixer.convolution, out=mixer.convolved, live=mixer.live)
    dconvolved, dscanned = mixer.like(mixer.xBC), mixer.by_head(mixer.like(mixer.z))

    def through_norm(y: Operand, dy: Operand) -> None:
        given = mixer.named("dy", weight="norm_weight", dweight="dnorm_weight") | {"x": y.merged(2), "dx": dy.merged(2)}
        RMSNORM_BACKWARD.plan_into(builder, mixer.options, **given, z=mixer.z, dz=dz, live=mixer.live)

    given = mixer.scan | mixer.named("dfinal_state", "dD", "ddt_bias", "dinitial_state") | mixer.xBC_of(dconvolved, "d")
    dA = mixer.like(mixer.operands["A"]) if call.options.A_is_log else call.operands["dA"]
    y = mixer.saved_y and mixer.by_head(mixer.saved_y)
    verdict = SSD_BACKWARD.plan_into(builder, mixer.options, through_norm, **given, y=y, dy=dscanned, ddt=ddt, dA=dA)
    if call.options.A_is_log:
        _rates(builder, call.operands["A"], call.operands["dA"], factor=dA)
    gradients = mixer.named(
        dfinal_state="dfinal_conv_state",
        dweight="dconv_weight",
        dbias="dconv_bias",
        dinitial_state="dinitial_conv_state",
    )
    CONV1D_BACKWARD.plan_into(builder, mixer.options, **mixer.convolution | gradients, dy=dconvolved, dx=dxBC)
    return verdict


def _kept(gpu: Gpu | None, sizes: Sizes, dtypes: Mapping[str, DType], options: Any) -> Results:
    """The scan's states, and its y for the norm's gradient. Without a norm the scan has the gate."""
    dtype = dtypes["zxbcdt"]
    of_scan = dict.fromkeys(("x", "B", "C") if "norm_weight" in dtypes else ("x", "B", "C", "z"), dtype)
    kept = kept_states(gpu, sizes, {**dtypes, **of_scan}, options)
    rows = sizes["batch"] if kept["saved_states"][0][0] else 0
    return kept | {"saved_y": ((rows, sizes["seqlen"], sizes["inner"]), dtype)}


MIXER_BACKWARD = Operation(spec.BACKWARD, plan_backward)
_SAVING = Operation(spec.SAVING, plan_forward, Operation(spec.FROM_SAVED, plan_backward), keeps=_kept)
MIXER = Operation(spec.FORWARD, plan_forward, MIXER_BACKWARD, saving=_SAVING)
MIXER_STEP = Operation(spec.STEP, plan_step)
MIXER_FLUSH = Operation(spec.FLUSH, plan_flush)


def step_sizes(model: Model) -> Sizes:
    """Of one token of one head."""
    channels = model.headdim + 2 * model.dstate
    return {"batch": 1, "nheads": 1, "channels": channels, "row": model.headdim + channels + 1} | model._asdict()


def step_examples(model: Model) -> Iterator[Example]:
    sizes = step_sizes(model) | {"length": model.width}
    for state in (model.dtype, FLOAT32):
        dtypes = {"state": state}
        call = example(MIXER_STEP, sizes, model.dtype, dtypes, headdim=model.headdim, A_is_log=True)
        yield from (call, misaligned(call))
