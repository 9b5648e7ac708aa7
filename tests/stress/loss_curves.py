"""Trains a small language model on Python's own library, with and without `enable()`, and plots the losses."""

import argparse
import contextlib
import random
import sysconfig
from pathlib import Path

import numpy as np
import torch
import transformers
from matplotlib.figure import Figure

from benchmarks.layer import adapter_enabled

STEPS, DOCUMENTS_IN_A_STEP, WINDOW = 500, 8, 25
DTYPES = torch.bfloat16, torch.float16
CONFIG = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 2, "num_heads": 4, "head_dim": 64}
CONFIG |= {"n_groups": 1, "state_size": 64, "chunk_size": 32, "use_cache": False}


def batches():
    """A document is the bytes of one paragraph."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    paragraphs = [list(each) for path in sources for each in path.read_bytes().split(b"\n\n") if 2 <= len(each) <= 200]
    chooser = random.Random(0)
    return [chooser.sample(paragraphs, DOCUMENTS_IN_A_STEP) for _ in range(STEPS)]


def packed(documents):
    return transformers.DataCollatorWithFlattening()([{"input_ids": each} for each in documents])


def in_rows(documents):
    """Without `enable()` packed documents would mix, so each gets a row. The loss covers the same tokens."""
    labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, documents)), batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def losses(device, dtype, enabled):
    torch.manual_seed(0)
    model, found = transformers.Mamba2ForCausalLM(transformers.Mamba2Config(**CONFIG)).to(device).train(), []
    optimiser = torch.optim.AdamW(model.parameters(), 2e-3)
    scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
    with adapter_enabled() if enabled else contextlib.nullcontext():
        for documents in batches():
            batch = {name: each.to(device) for name, each in (packed if enabled else in_rows)(documents).items()}
            with torch.autocast(device, dtype):
                loss = model(**batch).loss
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


def draw(device, path):
    figure = Figure(figsize=(8, 3), layout="constrained")
    steps = np.arange(WINDOW, STEPS + 1, WINDOW)
    for axes, dtype in zip(figure.subplots(1, 2, sharey=True), DTYPES, strict=True):
        ours, plain = (losses(device, dtype, enabled) for enabled in (True, False))
        axes.plot(steps, smoothed(plain), color="0.7", linewidth=5, label="transformers, a row for each document")
        axes.plot(steps, smoothed(ours), label="enable(), packed")
        name = "bfloat16" if dtype == torch.bfloat16 else "float16 with a loss scale"
        axes.set(title=f"{name}: within {largest_gap(ours, plain):.2%}", xlabel="step")
    figure.axes[0].set_ylabel(f"loss, mean of {WINDOW} steps")
    figure.axes[0].legend(frameon=False)
    figure.suptitle(f"On {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU backend'}")
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", type=Path)
    draw("cuda" if torch.cuda.is_available() else "cpu", parser.parse_args().plot)
