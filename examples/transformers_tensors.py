"""Runs the very tensors that a `transformers` Mamba2 layer passes to its scan through ssdnumba."""

import sys
from typing import Any
from unittest import mock

import torch
from transformers import Mamba2Config
from transformers.models.mamba2 import modeling_mamba2

import ssdnumba

TOKENS, BOUND = 2000, 4e-3


def scan_arguments(device: str) -> dict[str, Any]:
    """From a layer of mamba2-370m's sizes with random weights."""
    torch.manual_seed(0)
    config = Mamba2Config(hidden_size=1024, num_heads=32, head_dim=64, state_size=128, n_groups=1, num_hidden_layers=1)
    layer = modeling_mamba2.Mamba2Mixer(config, layer_idx=0).to(device, torch.bfloat16).eval()
    with mock.patch.object(modeling_mamba2, "mamba2_chunk_scan", side_effect=lambda x, *_, **__: x) as scan:
        layer(torch.randn(1, TOKENS, config.hidden_size, device=device, dtype=torch.bfloat16))
    keywords = {name: scan.call_args.kwargs[name] for name in ("D", "dt_bias", "dt_softplus", "dt_limit")}
    return dict(zip(("x", "dt", "A", "B", "C"), scan.call_args.args, strict=True)) | keywords


@torch.no_grad()
def main() -> int:
    arguments = scan_arguments("cuda" if torch.cuda.is_available() else "cpu")
    print("x has strides", arguments["x"].stride())
    print(ssdnumba.explain(**arguments))
    y, _ = ssdnumba.ssd(**arguments)
    expected = torch.from_numpy(ssdnumba.reference.ssd(**arguments)[0])
    error = ((y.cpu() - expected).norm(dim=(1, 3)) / expected.norm(dim=(1, 3))).max().item()
    print(f"largest relative error of any head: {error:.1e} (bound {BOUND:.0e})")
    return 0 if error <= BOUND else 1


if __name__ == "__main__":
    sys.exit(main())
