"""The projection's parts, and what the convolution, the scan and the norm are told alike."""

import math
from typing import Any

from ssdnumba.dsl.tiles.sizes import ceil_div
from ssdnumba.dtypes import FLOAT32, FLOAT64
from ssdnumba.errors import ArgumentError
from ssdnumba.ops.mixer import cpu
from ssdnumba.ops.mixer.kernels.config import Rates, RatesArguments
from ssdnumba.ops.rmsnorm.plan import RMSNORM
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.documents import with_marks
from ssdnumba.plan.operand import Operand, Operands, tensor_of
from ssdnumba.plan.operation import Call, Operation, Verdict, can_start_early
from ssdnumba.spec.op_spec import Sizes

Given = dict[str, Operand | None]


def plan_rates(builder: Builder, A_log: Operand, out: Operand, **factor: Operand) -> None:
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
    plan_rates(builder, A_log, A)
    return call.operands | {"A": A}


def with_two_axes(call: Call, *names: str) -> Call:
    """For tensors that may have an axis of 1 in the middle."""
    longer = [name for name in names if name in call.operands and len(call.operands[name].shape) == 3]
    return call._replace(operands=call.operands | {name: call.operands[name].without_axis(1) for name in longer})


def parts_of(row: Operand, sizes: Sizes) -> list[Operand]:
    return row.split(sizes["inner"], sizes["channels"], sizes["nheads"])


class Mixer:
    def __init__(self, builder: Builder, call: Call) -> None:
        self.builder, self.sizes = builder, call.sizes
        self.operands = with_marks(builder, with_A(builder, with_two_axes(call, "conv_weight", "dconv_weight")))
        self.z, self.xBC, self.dt = parts_of(call.operands["zxbcdt"], call.sizes)
        group_size = call.options.group_size or call.sizes["inner"] // call.sizes["ngroups"]
        self.options = call.options._asdict() | {"dt_softplus": True, "group_size": group_size}
        # The convolution finds the padding, so that the norm does not read its z.
        has_padding = self.operands.keys() & {"cu_seqlens", "state_indices", "marks"}
        self.live = builder.scratch(self.z.shape[:-1], FLOAT32) if has_padding else None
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

    def apart(self, operand: Operand, axis: int = -1) -> list[Operand]:
        """The channels of x, and those of B and C."""
        return operand.split(self.sizes["inner"], self.sizes["channels"] - self.sizes["inner"], axis=axis)

    def BC_of(self, channels: Operand, prefix: str = "") -> Given:
        groups = self.sizes["ngroups"], self.sizes["dstate"]
        B, C = channels.split(math.prod(groups), math.prod(groups))
        return {f"{prefix}B": B.unflattened(*groups), f"{prefix}C": C.unflattened(*groups)}

    def xBC_of(self, channels: Operand, prefix: str = "") -> Given:
        x, BC = self.apart(channels)
        return {f"{prefix}x": self.by_head(x)} | self.BC_of(BC, prefix)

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
        return given | {"dt": self.dt}

    def scan_and_normalise(self, scan: Operation, given: Given, *more: Any) -> Verdict:
        out, weight = self.operands["out"], self.operands.get("norm_weight")
        if weight is None:
            return scan.plan_into(
                self.builder, self.options, *more, **self.scan | given, z=self.by_head(self.z), out=self.by_head(out)
            )
        y = self.saved_y or self.like(out)
        verdict = scan.plan_into(self.builder, self.options, *more, **self.scan | given, out=self.by_head(y))
        RMSNORM.plan_into(self.builder, self.options, x=y, z=self.z, weight=weight, live=self.live, out=out)
        return verdict


def check_pools(operands: Operands, first: str, second: str) -> None:
    """One index serves both, and on the GPU a row past either pool would count as padding in only one."""
    pools = [operands[name].shape[0] for name in (first, second) if name in operands]
    if "state_indices" in operands and len(set(pools)) > 1:
        raise ArgumentError(f"{first} has {pools[0]} rows and {second} has {pools[1]}; pools of one size are needed")
