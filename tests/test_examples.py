"""The examples, and the Python in the README and the docs."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from ssdnumba_adapters import transformers as adapter

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def run_example(device, *arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "cpu"), pytest.param("cuda", "hopper", marks=pytest.mark.hopper)]
)
def test_the_tensors_of_a_transformers_layer(device, backend):
    printed = run_example(device, "examples/transformers_tensors.py")
    assert f"backend {backend}" in printed
    assert "copy of" not in printed


@on_each_device
def test_serving(device):
    printed = run_example(device, "examples/serve.py")
    assert f"decode steps on {device}" in printed
    assert re.search(r"\d{3} prompt tokens came from the cache, and \d{2,} drafts were accepted", printed)


@on_each_device
def test_the_training_loss_falls_and_follows_a_plain_scan(device):
    example = runpy.run_path(ROOT / "examples/train_recall.py")
    torch.manual_seed(0)
    model = example["Model"]()
    ours, plain = (
        np.array(list(example["losses"](model, example[scan], 100, device))) for scan in ("our_scan", "plain_scan")
    )
    np.testing.assert_allclose(ours, plain, rtol=2e-2)
    assert ours[-10:].mean() < 0.75 * ours[:10].mean()


def test_context_parallelism_from_torchrun():
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    assert "rank 1 of 2" in run_example("cpu", *torchrun, "examples/context_parallel.py")


@on_each_device
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_a_page_runs(page, device, monkeypatch):
    """A page's blocks run in order, in one namespace, and check their own results."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    blocks, namespace = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), {}
    try:
        for block in blocks:
            exec(compile(block, page.name, "exec"), namespace)
    finally:
        adapter.disable()
    assert namespace.get("device", device) == device
