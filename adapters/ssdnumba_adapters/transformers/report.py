"""Says what of a model runs on our kernels, and why the rest does not."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ssdnumba_adapters._patches import layers_of
from ssdnumba_adapters.transformers.functions import CONVOLUTION, SCAN, beyond_kernels
from ssdnumba_adapters.transformers.self_check import ENABLED, Support


class Row(NamedTuple):
    name: str  # of a Mamba-2 layer or a norm, as `named_modules` gives it
    on_kernels: Literal["wholly", "in part", "not at all"]
    why: str


@dataclass(frozen=True, repr=False)
class Report:
    """It prints as a table, in which modules that differ only in their number share a line."""

    rows: list[Row]
    notes: list[str]

    def __repr__(self) -> str:
        lines = defaultdict(list)
        for name, on_kernels, why in self.rows:
            lines[re.sub(r"\.\d+\b", ".*", name), on_kernels, why].append(name)
        table = Table("module", "count", "on our kernels", "why", box=None, pad_edge=False)
        for (pattern, on_kernels, why), names in lines.items():
            table.add_row(Text(pattern if len(names) > 1 else names[0]), str(len(names)), on_kernels, Text(why))
        Console(file=(text := io.StringIO()), width=200, force_jupyter=False, force_terminal=False).print(table)
        return "\n".join([*map(str.rstrip, text.getvalue().splitlines()), *self.notes])


def _why_unknown(layer: Any, what: str = "layer") -> str:
    if type(layer).__module__.startswith("transformers_modules"):
        return "the model has remote code, whose classes enable() never sees; load it without trust_remote_code"
    return f"{type(layer).__name__} is no {what} that enable() knows" if ENABLED else "enable() has not been called"


def _runs(module: Any, ours: Any) -> bool:
    forward = getattr(module, "_old_forward", module.forward)  # accelerate's hooks call that
    return ours in layers_of(getattr(forward, "__func__", forward))


def _obstacle(layer: Any, support: Support) -> str | None:
    if support.fusion is None:
        return support.obstacle
    if not _runs(layer, support.forward):
        return "its forward has been wrapped or replaced"
    found = support.fusion.parameters_or_obstacle(layer, layer.A_log.device)
    return found if isinstance(found, str) else None


def _layer_row(name: str, layer: Any, support: Support | None) -> Row:
    if support is None:
        return Row(name, "not at all", _why_unknown(layer))
    if (obstacle := _obstacle(layer, support)) is None:
        return Row(name, "wholly", "all between its two projections is one call")
    has_kernels = support.functions.keys() & {CONVOLUTION, SCAN} and not beyond_kernels(layer.A_log)
    return Row(name, "in part" if has_kernels else "not at all", f"it runs its own code: {obstacle}")


def _plain_norm_row(name: str, norm: Any) -> Row:
    support = next((each for each in ENABLED.values() if isinstance(norm, each.family.plain_norm)), None)
    if support is None:
        return Row(name, "not at all", _why_unknown(norm, "norm"))
    if support.norms is None:
        return Row(name, "not at all", str(support.norm_obstacle))
    if not _runs(norm, support.norms.forward):
        return Row(name, "not at all", "its forward has been replaced")
    if reason := beyond_kernels(norm.weight):
        return Row(name, "not at all", reason)
    if support.blocks is None:
        reason = support.norm_obstacle or "the model's code was changed before enable()"
    elif not support.norms.is_unchanged(norm):
        reason = "it has been wrapped or hooked"
    if reason:
        return Row(name, "in part", f"torch does the cast and the residual sum before it: {reason}")
    return Row(name, "wholly", "with the cast and the residual sum before it")


def _norm_notes(layer: Any, support: Support) -> Iterator[str]:
    if support.fusion is None or type(norm := support.fusion.norm_of(layer)) is not support.fusion.norm_class:
        return
    options, fused_size = support.fusion.norm_options(norm), layer.intermediate_size // layer.n_groups
    ending = "ssdnumba follows transformers, so a model that was trained on that path gives other results here."
    if options["group_size"] != fused_size:
        yield (
            f"This transformers normalises over {options['group_size']} channels, and mamba-ssm's fused path over"
            f" each group of {fused_size}. {ending}"
        )
    if options["norm_before_gate"]:
        yield f"This transformers normalises before the gate, and its call of mamba-ssm's fused path after it. {ending}"


def report(model: Any) -> Report:
    """For each Mamba-2 layer and each norm, as they are now.

    A single call also runs a layer's own code if its cache records the past, or is of another library's class.
    Torch does a block's last sum if the call returns hidden states, or if any block is hooked, wrapped or checkpointed.
    """
    rows: dict[str, Row] = {}
    notes: list[str] = []
    for name, module in model.named_modules():
        if hasattr(module, "A_log") and hasattr(module, "conv1d"):
            support = next((each for each in ENABLED.values() if isinstance(module, each.family.layer)), None)
            rows[name] = _layer_row(name, module, support)
            notes += _norm_notes(module, support) if support else []
        elif "Norm" in type(module).__name__:
            layer = rows.get(name.rpartition(".")[0])
            if layer is None:
                rows[name] = _plain_norm_row(name, module)
            else:
                rows[name] = Row(name, "wholly" if layer.on_kernels == "wholly" else "not at all", layer.why)
    return Report(list(rows.values()), list(dict.fromkeys(notes)))
