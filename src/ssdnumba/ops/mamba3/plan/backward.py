"""Plans `mamba3_backward`: the scan's backward, and then the way back through what came before the scan."""

from ssdnumba.dsl.language import ELEMENTS
from ssdnumba.dsl.tiles.phases import TILE_ANGLES
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, WARP, ceil_div
from ssdnumba.dtypes import BFLOAT16, FLOAT32
from ssdnumba.ops.mamba3 import cpu
from ssdnumba.ops.mamba3.kernels.config import (
    GradAngles,
    GradAnglesArguments,
    GradStates,
    GradStatesArguments,
    GradWeights,
    GradWeightsArguments,
    Torques,
    TurnBack,
    TurnBackArguments,
)
from ssdnumba.ops.mamba3.plan.forward import Prelude
from ssdnumba.ops.mamba3.plan.records import state_of
from ssdnumba.ops.scan.plan import SSD_BACKWARD, interval_count, interval_length
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.copies import clear, copy
from ssdnumba.plan.operand import Operands, tensor_of
from ssdnumba.plan.operation import Call, Verdict, can_start_early
from ssdnumba.plan.row_sums import add_rows


class _Backward(Prelude):
    def plan(self) -> None:
        builder, operands = self.builder, self.operands
        self.length = interval_length(self.rotates_on_chip)
        self.intervals = interval_count(self.problem, self.length)
        self.terms = ceil_div(self.problem.headdim, TILE) if self.rotates_on_chip else 1  # in a head's dk and dq
        for name in ("final_state_ssm", "final_state_B"):  # they turn with the angles
            if f"d{name}" in operands and not builder.on_cpu:
                operands[name] = builder.scratch(operands[f"d{name}"].shape, FLOAT32)
        super().plan()
        self._scan()
        if builder.on_cpu:
            builder.call_on_host(cpu.after_scan, operands)
        else:
            self._grad_states()
            if not self.rotates_on_chip:
                self._turn_back()
            if self.bias_shares:
                add_rows(builder, self.bias_shares, operands, self.intervals * self.terms)
            self._grad_angles()
            self._grad_weights()
        if "entering" in operands:
            copy(builder, "copy of the initial state's gradient", operands["dentering"], operands["dinitial_state_ssm"])

    def _scan(self) -> None:
        builder, problem, operands = self.builder, self.problem, self.operands
        operands |= {
            name: builder.scratch(operands["dt"].shape, problem.state_dtype) for name in ("dweights", "down_dt")
        }
        if "entering" in operands:
            operands["dentering"] = builder.scratch(problem.state_shape, problem.state_dtype)
        if not builder.on_cpu:
            self._allocate_sums()
        given = self.for_scan(
            "dy", "dx", "dz", "dD", "dlog_decay", "down_dt", "boundary_torques", ddt="dweights",
            dinitial_state="dentering", final_state="final_state_ssm", dfinal_state="dfinal_state_ssm",
        )  # fmt: skip
        if self.rotates_on_chip:
            given |= self.for_scan("dB", "dC", "token_torques", dlast_k="dfinal_state_B")
            given |= {f"{name}_shares": shares for name, shares in self.bias_shares.items()}
        else:
            operands |= {"dk": self.for_each_head(), "dq": self.for_each_head()}
            operands["g_dot_x"] = builder.scratch(operands["dt"].shape, problem.state_dtype)
            given |= self.for_scan("g_dot_x", dB="dk", dC="dq")
        SSD_BACKWARD.plan_into(builder, self.options, **given)

    def _allocate_sums(self) -> None:
        builder, problem, operands, tiles = self.builder, self.problem, self.operands, self.turned_tiles
        boundaries = self.in_a_row(self.length) + (problem.nseqs if problem.packed else 1)
        operands["boundary_torques"] = builder.scratch(
            (problem.batch, boundaries, problem.nheads, tiles * TILE_ANGLES), FLOAT32
        )
        operands["whole_torques"] = builder.scratch((problem.nseqs, problem.nheads, self.dims.nangles), FLOAT32)
        shape = problem.batch, problem.nheads * self.terms, self.in_a_row(CHUNK), tiles, CHUNK * TILE_ANGLES
        operands["token_torques"] = builder.scratch(shape, BFLOAT16 if self.tile_dtype == BFLOAT16 else FLOAT32)
        self.bias_shares: Operands = {
            name: builder.scratch((self.intervals * self.terms, *operands[name].shape), FLOAT32)
            for name in ("dB_bias", "dC_bias")
            if name in operands
        }
        for name, shares in self.bias_shares.items() if self.rotates_on_chip and problem.packed else ():
            clear(builder, f"zeros for the shares in {name} of intervals with no tokens", shares)

    @property
    def _torques(self) -> Torques:
        of_tokens, at_boundaries, whole = (
            tensor_of(self.operands[f"{name}_torques"]) for name in ("token", "boundary", "whole")
        )
        return Torques(of_tokens, self.terms, at_boundaries, whole, self.length)

    def _grad_states(self) -> None:
        builder, operands = self.builder, self.operands
        heads = (self.problem.nseqs, self.problem.nheads)
        if "entering" in operands:
            operands["dfirst_weight"] = builder.scratch(heads, FLOAT32)
        states = (
            state_of(operands, name) for name in ("initial_state", "dinitial_state", "final_state", "dfinal_state")
        )
        tensors = (tensor_of(operands.get(name)) for name in ("entering", "dentering", "dx", "dk", "dfirst_weight"))
        arguments = GradStatesArguments._make((self.scan, self._torques, *states, *tensors))
        kernel = GradStates(can_start_early(builder))
        builder.launch("the gradients at the sequences' ends", kernel, heads[0] * heads[1], arguments)

    def _turn_back(self) -> None:
        names = ("token_torques", *TurnBackArguments._fields[2:])
        targets = self.operands | self.bias_shares
        arguments = TurnBackArguments._make((self.scan, *(tensor_of(targets.get(name)) for name in names)))
        blocks = self.intervals * self.problem.ngroups * ceil_div(self.problem.dstate, TILE)
        self.builder.launch("dk and dq, turned back", TurnBack(can_start_early(self.builder)), blocks, arguments)

    def _grad_angles(self) -> None:
        builder, problem, operands = self.builder, self.problem, self.operands
        dangles, tasks = operands["dangles"], self.intervals * self.turned_tiles
        kernel = GradAngles(ELEMENTS[dangles.dtype], dangles.shape[2] == 1, can_start_early(builder))
        resident = builder.gpu.multiprocessors * kernel.blocks_per_sm
        heads = ceil_div(problem.nheads, max(1, resident // max(1, tasks)))  # with few intervals, splits fill the GPU
        splits = ceil_div(problem.nheads, heads)
        if kernel.shares_angles:
            dangles = builder.scratch((splits * problem.batch, *dangles.shape[1:]), FLOAT32)
        operands["dturning_dt"] = builder.scratch((self.turned_tiles, *operands["dt"].shape), FLOAT32)
        targets = tensor_of(dangles), tensor_of(operands["dturning_dt"])
        arguments = GradAnglesArguments(self.scan, self._torques, *targets, problem.batch, heads)
        threads = self.length // kernel.tokens.count * WARP
        builder.launch("the gradient of the angles", kernel, tasks * splits, arguments, threads)
        if kernel.shares_angles:
            add_rows(builder, {"dangles": dangles}, operands, splits)

    def _grad_weights(self) -> None:
        names = "dweights", "down_dt", "dturning_dt", "dfirst_weight", "ddt", "dtrap"
        arguments = GradWeightsArguments._make((self.scan, *(tensor_of(self.operands.get(name)) for name in names)))
        kernel = GradWeights(can_start_early(self.builder))
        blocks = interval_count(self.problem, kernel.tokens) * ceil_div(self.problem.nheads, WARP)
        self.builder.launch("the gradients of dt and trap", kernel, blocks, arguments)


def plan_backward(builder: Builder, call: Call) -> Verdict:
    backward = _Backward(builder, call)
    backward.plan()
    return backward.verdict
