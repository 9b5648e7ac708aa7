"""The problems that are timed, and their inputs."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

Tensors = dict[str, Any]


@dataclass(frozen=True)
class Case:
    name: str
    batch: int
    seqlen: int
    nheads: int
    ngroups: int = 1
    headdim: int = 64
    dstate: int = 128
    # Measured separately on an H100; docs/performance.md names the commits.
    mamba_ssm: float | None = None
    fused_triton: float | None = None
    cutlass: float | None = None

    @property
    def sizes(self) -> str:
        return f"{self.batch}, {self.seqlen}, {self.nheads}, {self.ngroups}, {self.headdim}, {self.dstate}"

    def inputs(
        self, seed: int, dtype: torch.dtype = torch.bfloat16, gated: bool = False, device: str = "cuda"
    ) -> Tensors:
        """As Mamba-2 starts out: A in [-16, -1] and step sizes around [0.001, 0.1]."""
        torch.manual_seed(seed)

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(self.batch, self.seqlen, *shape, device=device, dtype=dtype)

        typical_step = torch.empty(self.nheads, device=device).uniform_(-6.9, -2.3).exp()
        tensors = {
            "x": normal(self.nheads, self.headdim),
            "dt": normal(self.nheads),
            "A": -torch.empty(self.nheads, device=device).uniform_(1, 16),
            "B": normal(self.ngroups, self.dstate),
            "C": normal(self.ngroups, self.dstate),
            "D": torch.randn(self.nheads, device=device),
            "dt_bias": typical_step.expm1().log(),
        }
        return tensors | {"z": normal(self.nheads, self.headdim)} if gated else tensors

    def mixer_inputs(self, seed: int, dtype: torch.dtype = torch.bfloat16, device: str = "cuda") -> Tensors:
        scan, inner = replace(self, seqlen=0).inputs(seed, dtype, device=device), self.nheads * self.headdim
        channels, normal = inner + 2 * self.ngroups * self.dstate, partial(torch.randn, device=device, dtype=dtype)
        return {name: scan[name] for name in ("A", "D", "dt_bias")} | {
            "zxbcdt": normal(self.batch, self.seqlen, inner + channels + self.nheads),
            "conv_weight": normal(channels, 4) / 2,
            "conv_bias": normal(channels) / 2,
            "norm_weight": 1 + normal(inner) / 4,
        }


CASES = {
    case.name: case
    for case in (
        Case("mamba2-370m", 8, 4096, 32, mamba_ssm=661, fused_triton=510, cutlass=265),
        Case("mamba2-2.7b", 4, 4096, 80, mamba_ssm=733, fused_triton=498, cutlass=389),
        Case("nemotron-h-8b", 2, 8192, 128, 8, mamba_ssm=1236, fused_triton=841, cutlass=516),
        Case("bamba-prefill", 1, 16384, 128, mamba_ssm=1172, fused_triton=722, cutlass=513),
        Case("long-context", 1, 65536, 24, mamba_ssm=1271, fused_triton=910, cutlass=1883),
        Case("short-prompt", 1, 512, 64, mamba_ssm=30.8, fused_triton=33.2, cutlass=22.8),
        Case("cutlass-default", 3, 1024, 4, 2, mamba_ssm=26.9, fused_triton=81.3, cutlass=36.6),
        Case("nemotron-nano", 2, 4096, 128, 8, headdim=80, mamba_ssm=810, fused_triton=727),
        Case("falcon-h1-7b", 2, 4096, 24, headdim=128, dstate=256, mamba_ssm=251, fused_triton=301),
        Case("zamba2-2.7b", 4, 4096, 80, dstate=64, mamba_ssm=543, fused_triton=440),
    )
}
# The prompts that a server packs into one call.
PREFILLS = {
    "one of 8,192": (8192,),
    "one of 2,048": (2048,),
    "16 of 512": (512,) * 16,
    "six ragged": (5000, 37, 1900, 1, 700, 554),
    "30 short": (37, 250, 122) * 10,
    "one long and 11 short": (7840, *[32] * 11),
}
