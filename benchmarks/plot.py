"""Draws the standard cases."""

from pathlib import Path

from benchmarks.cases import CASES
from benchmarks.report import Row


def draw(rows: list[Row], gpu: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    cases = [CASES[row["case"]] for row in rows]
    series = {
        "ssdnumba": ([row["ssdnumba us"] for row in rows], "#0b6e4f"),
        "CUTLASS example 111 (measured separately)": ([case.cutlass for case in cases], "#7fa7c9"),
        "fused Triton (measured separately)": ([case.fused_triton for case in cases], "#e0b36a"),
        "mamba-ssm (measured separately)": ([case.mamba_ssm for case in cases], "#a0a0a0"),
    }
    figure = Figure(figsize=(11.5, 4), layout="constrained")
    axes = figure.subplots()
    for slot, (label, (times, colour)) in enumerate(series.items()):
        known = [(index, time) for index, time in enumerate(times) if time]
        places = [index + 0.21 * (slot - 1.5) for index, _ in known]
        bars = axes.bar(
            places, [100 * rows[index]["floor us"] / time for index, time in known], 0.2, label=label, color=colour
        )
        axes.bar_label(bars, [f"{time:.0f}" for _, time in known], fontsize=6.5, padding=1)
    axes.set_xticks(range(len(cases)), [case.name for case in cases], fontsize=8)
    axes.set(ylabel="% of the speed that memory allows", ylim=(0, 112), yticks=range(0, 101, 20))
    axes.set_title(f"Forward in bfloat16 on an {gpu}. Labels are microseconds.", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8, ncols=4, loc="upper center")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "ssdnumba"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
