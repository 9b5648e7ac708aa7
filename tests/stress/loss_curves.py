"""Trains small language models on Python's own library, with and without `enable()`, and plots the losses."""

import argparse
import contextlib
import functools
import random
import sysconfig
from pathlib import Path

import numpy as np
import torch
import transformers
from matplotlib.figure import Figure

from benchmarks import peers
from benchmarks.layer import adapter_enabled
from ssdnumba_adapters import mamba_ssm as mamba_ssm_adapter
from ssdnumba_adapters import transformers as transformers_adapter

STEPS, DOCUMENTS_IN_A_STEP, WINDOW, LONGEST = 500, 8, 25, 200
BYTES, WIDTH, IGNORED = 256, 128, -100
COMMON = {"vocab_size": BYTES, "hidden_size": WIDTH, "num_hidden_layers": 2, "use_cache": False}
CONFIGS = {
    "Mamba2": COMMON | {"num_heads": 4, "head_dim": 64, "n_groups": 1, "state_size": 64, "chunk_size": 32},
    "Bamba": COMMON
    | {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_n_groups": 1, "mamba_d_state": 64, "mamba_chunk_size": 32}
    | {"attn_layer_indices": [1], "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 2 * WIDTH},
}
RUNS = ("Mamba2", torch.bfloat16), ("Mamba2", torch.float16), ("Bamba", torch.bfloat16), ("Mamba3", torch.bfloat16)


def batches():
    """A document is the bytes of one paragraph."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    paragraphs = [
        list(each) for path in sources for each in path.read_bytes().split(b"\n\n") if 2 <= len(each) <= LONGEST
    ]
    chooser = random.Random(0)
    return [chooser.sample(paragraphs, DOCUMENTS_IN_A_STEP) for _ in range(STEPS)]


def packed(documents):
    return transformers.DataCollatorWithFlattening()([{"input_ids": each} for each in documents])


def in_rows(documents):
    """Without `enable()` packed documents would mix, so each gets a row. The loss covers the same tokens."""
    labels = torch.tensor([each + [IGNORED] * (LONGEST - len(each)) for each in documents])
    return {"input_ids": labels.clamp(min=0), "labels": labels}


class Mamba3Model(torch.nn.Module):
    """Around mamba-ssm's layer, which its own model cannot hold."""

    def __init__(self):
        super().__init__()
        from mamba_ssm.modules.mamba3 import Mamba3

        self.embedding, self.head = torch.nn.Embedding(BYTES, WIDTH), torch.nn.Linear(WIDTH, BYTES)
        self.layers = torch.nn.ModuleList(Mamba3(WIDTH, headdim=64) for _ in range(2))

    def forward(self, input_ids, labels, position_ids=None):
        normed = functools.partial(torch.nn.functional.rms_norm, normalized_shape=[WIDTH])
        hidden, seq_idx = self.embedding(input_ids), None if position_ids is None else (position_ids == 0).cumsum(1)
        for layer in self.layers:
            hidden = hidden + layer(normed(hidden), seq_idx=seq_idx)
        return {"loss": torch.nn.functional.cross_entropy(self.head(normed(hidden))[:, :-1].mT, labels[:, 1:])}


def model_of(family):
    torch.manual_seed(0)
    if family == "Mamba3":
        peers.without_tuning()
        return Mamba3Model(), mamba_ssm_adapter
    config = getattr(transformers, f"{family}Config")(**CONFIGS[family])
    return transformers.AutoModelForCausalLM.from_config(config), transformers_adapter


def losses(family, dtype, enabled):
    (model, adapter), found = model_of(family), []
    optimiser = torch.optim.AdamW(model.cuda().train().parameters(), 2e-3)
    scaler = torch.amp.GradScaler(enabled=dtype == torch.float16)
    with adapter_enabled(adapter) if enabled else contextlib.nullcontext():
        for documents in batches():
            batch = {name: each.cuda() for name, each in (packed if enabled else in_rows)(documents).items()}
            with torch.autocast("cuda", dtype):
                loss = model(**batch)["loss"]
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
            found.append(loss.item())
    return np.array(found)


def smoothed(curve):
    return curve.reshape(-1, WINDOW).mean(1)


def largest_gap(ours, plain):
    return float(abs(smoothed(ours) / smoothed(plain) - 1).max())


def draw(curves, path):
    """Of each run, ours and the plain one."""
    figure = Figure(figsize=(11, 3), layout="constrained")
    steps = np.arange(WINDOW, STEPS + 1, WINDOW)
    for axes, (family, dtype), (ours, plain) in zip(
        figure.subplots(1, len(RUNS), sharey=True), RUNS, curves, strict=True
    ):
        axes.plot(steps, smoothed(plain), color="0.7", linewidth=5, label="plain, in rows")
        axes.plot(steps, smoothed(ours), label="enable(), packed")
        name = str(dtype).removeprefix("torch.")
        axes.set(title=f"{family}, {name}\nwithin {largest_gap(ours, plain):.2%}", xlabel="step")
    figure.axes[0].set_ylabel(f"loss, mean of {WINDOW} steps")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", type=Path)
    plot = parser.parse_args().plot
    draw([[losses(family, dtype, enabled) for enabled in (True, False)] for family, dtype in RUNS], plot)
