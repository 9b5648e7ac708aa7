"""Plans `mamba3_backward`: the scan's backward, and then the way back through what came before the scan."""

from ssdnumba.dsl.language import ELEMENTS
from ssdnumba.dsl.tiles.phases import TILE_ANGLES
from ssdnumba.dsl.tiles.sizes import TILE, WARP, ceil_div
from ssdnumba.dtypes import FLOAT32
from ssdnumba.ops.mamba3 import cpu
from ssdnumba.ops.mamba3.kernels.config import (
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
from ssdnumba.plan.copies import copy
from ssdnumba.plan.operand import Operands, tensor_of
from ssdnumba.plan.operation import Call, Verdict, can_start_early
from ssdnumba.plan.row_sums import add_rows

WAVES = 2  # of blocks that turn the gradients back. With fewer, a group's heads are split


class _Backward(Prelude):
    def plan(self) -> None:
        builder, operands = self.builder, self.operands
        self.length = interval_length(self.rotates_on_chip)
        for name in ("final_state_ssm", "final_state_B"):  # they turn with the angles
            if f"d{name}" in operands and not builder.on_cpu:
                operands[name] = builder.scratch(operands[f"d{name}"].shape, FLOAT32)
        super().plan()
        self._scan()
        if builder.on_cpu:
            builder.call_on_host(cpu.after_scan, operands)
        else:
            self._grad_states()
            self._turn_back()
            self._grad_weights()
        if "entering" in operands:
            copy(builder, "copy of the initial state's gradient", operands["dentering"], operands["dinitial_state_ssm"])

    def _scan(self) -> None:
        builder, problem, operands = self.builder, self.problem, self.operands
        for name in ("dweights", "down_dt", "g_dot_x"):
            operands[name] = builder.scratch(operands["dt"].shape, problem.state_dtype)
        if "entering" in operands:
            operands["dentering"] = builder.scratch(problem.state_shape, problem.state_dtype)
        operands["dk"], operands["dq"] = self.for_each_head(), self.for_each_head()
        if not builder.on_cpu:
            boundaries = self.in_a_row(self.length) + (problem.nseqs if problem.packed else 1)
            shape = problem.batch, boundaries, problem.nheads, self.turned_tiles * TILE_ANGLES
            operands["torques"] = builder.scratch(shape, FLOAT32)
        given = self.for_scan(
            "dy", "dx", "dz", "dD", "dlog_decay", "down_dt", "g_dot_x", "torques", ddt="dweights",
            dinitial_state="dentering", final_state="final_state_ssm", dfinal_state="dfinal_state_ssm",
            **{"dk": "dk", "dq": "dq"} if self.rotates_on_chip else {"dB": "dk", "dC": "dq"},
        )  # fmt: skip
        SSD_BACKWARD.plan_into(builder, self.options, **given)

    @property
    def _torques(self) -> Torques:
        return Torques(tensor_of(self.operands["torques"]), tensor_of(self.operands["whole_torques"]), self.length)

    def _grad_states(self) -> None:
        builder, operands, heads = self.builder, self.operands, (self.problem.nseqs, self.problem.nheads)
        operands["whole_torques"] = builder.scratch((*heads, self.dims.nangles), FLOAT32)
        if "entering" in operands:
            operands["dfirst_weight"] = builder.scratch(heads, FLOAT32)
        states = (
            state_of(operands, name) for name in ("initial_state", "dinitial_state", "final_state", "dfinal_state")
        )
        tensors = (tensor_of(operands.get(name)) for name in ("entering", "dentering", "dx", "dk", "dfirst_weight"))
        arguments = GradStatesArguments._make((self.record, self._torques, *states, *tensors))
        kernel = GradStates(can_start_early(builder))
        builder.launch("the gradients at the sequences' ends", kernel, heads[0] * heads[1], arguments)

    def _turn_back(self) -> None:
        builder, problem, operands, dims = self.builder, self.problem, self.operands, self.dims
        intervals = interval_count(problem, self.length)
        tasks = intervals * problem.ngroups * ceil_div(problem.dstate, TILE)
        most = max(1, WAVES * builder.gpu.multiprocessors // max(1, tasks))
        heads = ceil_div(dims.heads_per_group, most)
        splits = ceil_div(dims.heads_per_group, heads)
        operands["dturning_dt"] = builder.scratch((self.turned_tiles, *operands["dt"].shape), FLOAT32)

        sums = [(self._shares(intervals, "dB_bias", "dC_bias"), intervals)]
        if splits > 1:
            sums.append((self._shares(splits, "dB", "dC"), splits))
        shares_angles = operands["angles"].shape[2] == 1
        if shares_angles:
            sums.append((self._shares(problem.ngroups * splits, "dangles"), problem.ngroups * splits))
        targets = operands | {name: share for shares, _ in sums for name, share in shares.items()}
        names = "dk", "dq", "own_dt", "g_dot_x", "dB", "dC", "dB_bias", "dC_bias", "dangles", "dturning_dt"
        counts = problem.batch, intervals, heads, splits, int(shares_angles)
        arguments = TurnBackArguments._make(
            (self.record, self._torques, *(tensor_of(targets.get(name)) for name in names), *counts)
        )
        kernel = TurnBack(ELEMENTS[self.tile_dtype], can_start_early(builder))
        threads = self.length // kernel.tokens.count * WARP
        builder.launch("the gradients of k and q, turned back", kernel, tasks * splits, arguments, threads)
        for shares, rows in sums:
            if shares:
                add_rows(builder, shares, operands, rows)

    def _shares(self, count: int, *names: str) -> Operands:
        """Of those gradients that are wanted. A tensor of tokens has them along its batch axis."""
        shapes = {name: self.operands[name].shape for name in names if name in self.operands}
        return {
            name: self.builder.scratch((count * shape[0], *shape[1:]) if len(shape) == 4 else (count, *shape), FLOAT32)
            for name, shape in shapes.items()
        }

    def _grad_weights(self) -> None:
        names = "dweights", "down_dt", "dturning_dt", "dfirst_weight", "ddt", "dtrap"
        arguments = GradWeightsArguments._make((self.record, *(tensor_of(self.operands.get(name)) for name in names)))
        kernel = GradWeights(can_start_early(self.builder))
        blocks = interval_count(self.problem, kernel.tokens) * ceil_div(self.problem.nheads, WARP)
        self.builder.launch("the gradients of dt and trap", kernel, blocks, arguments)


def plan_backward(builder: Builder, call: Call) -> Verdict:
    backward = _Backward(builder, call)
    backward.plan()
    return backward.verdict
