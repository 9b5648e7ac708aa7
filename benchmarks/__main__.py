"""Time ssdnumba. Every result is checked before it is timed."""

import argparse
import json
import platform
from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track

from benchmarks import (
    cliffs,
    cpu,
    decode,
    forward,
    frameworks,
    layer,
    linear_attention,
    mamba3,
    mixer,
    models,
    peers,
    plot,
    pool,
    prefill,
    serving,
    special,
    training,
)
from benchmarks.cases import CASES
from benchmarks.report import table_of
from benchmarks.timing import copy_rate

SUITES = {
    "forward": forward.standard,
    "forms": forward.forms,
    "special": special.special,
    "cliffs": cliffs.cliffs,
    "first-call": special.first_call,
    "sweep": forward.sweep,
    "training": training.training,
    "mamba-ssm-training": training.mamba_ssm_training,
    "linear-attention": linear_attention.linear_attention,
    "mamba3": mamba3.scan,
    "mamba3-step": mamba3.step,
    "decode": decode.decode,
    "buffered-decode": decode.buffered,
    "drift": decode.drift,
    "mixer": mixer.fused,
    "layer-parts": mixer.parts,
    "mixer-step": mixer.step,
    "prefill": prefill.prefill,
    "pool": pool.pool,
    "vllm": serving.vllm,
    "layer": layer.layer,
    "model": models.models,
    "jax": frameworks.jax_adapter,
    "context-parallel": frameworks.context_parallel,
    "cpu": cpu.cpu,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"of {', '.join(SUITES)}; default forward, or cpu")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--json", type=Path, help="write the figures here too")
    parser.add_argument("--plot", type=Path, help="draw the forward suite here")
    parser.add_argument("--warm-peers", action="store_true", help="only fill mamba-ssm's Triton cache, in parallel")
    flags = parser.parse_args()
    has_gpu, cases = torch.cuda.is_available(), [CASES[name] for name in flags.cases]
    suites = flags.suites or ["forward" if has_gpu else "cpu"]
    if unknown := set(suites) - set(SUITES):
        parser.error(f"no suite is called {', '.join(unknown)}")
    if not has_gpu and set(suites) != {"cpu"}:
        parser.error("torch sees no GPU, so only the cpu suite can run")
    if flags.plot and "forward" not in suites:
        parser.error("--plot needs the forward suite")
    if flags.warm_peers:
        scans = [
            partial(peers.run_scan, case, chunk, "mamba-ssm-training" in suites)
            for case in cases
            for chunk in peers.CHUNK_SIZES
        ]
        others = {("model",): models.warming_jobs(cases), ("mamba3",): [mamba3.run_peer]}
        peers.warm_cache(others.get(tuple(suites), scans))
        return

    console, results = Console(), {}
    machine = {"cpu": f"{platform.machine()}, {torch.get_num_threads()} threads", "torch": torch.__version__}
    if has_gpu:
        machine |= {"gpu": torch.cuda.get_device_name(), "copy rate": f"{copy_rate() / 1e6:.2f} TB/s"}
    console.print(machine)
    for name in suites:
        found = [measure() for measure in track(SUITES[name](cases), name, console=console, transient=True)]
        results[name] = [row for each in found for row in (each if isinstance(each, list) else [each])]
        console.print(table_of(name, results[name]))
        if flags.json:
            flags.json.write_text(json.dumps({"machine": machine, **results}, indent=1))
    if flags.plot:
        plot.draw(results["forward"], machine["gpu"], flags.plot)


if __name__ == "__main__":
    main()
