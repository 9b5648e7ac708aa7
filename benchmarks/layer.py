"""`transformers` under `enable()`: one Mamba2 layer with its projections."""

import contextlib
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch

from benchmarks import oracle
from benchmarks.cases import Case
from benchmarks.report import Measurement, Row
from benchmarks.timing import peak_mebibytes, wall_microseconds
from ssdnumba_adapters import transformers as transformers_adapter

AGREEMENT = 2e-2  # the layer's own code rounds dt to bfloat16
LAYER_CASES = "mamba2-370m", "mamba2-2.7b"


def mamba2_config(case: Case, **more: Any) -> Any:
    from transformers import Mamba2Config

    torch.manual_seed(0)
    sizes = {"num_heads": case.nheads, "head_dim": case.headdim, "state_size": case.dstate, "n_groups": case.ngroups}
    return Mamba2Config(hidden_size=case.nheads * case.headdim // 2, **sizes, **more)


@contextlib.contextmanager
def adapter_enabled(adapter: ModuleType) -> Iterator[None]:
    adapter.enable()
    try:
        yield
    finally:
        adapter.disable()


def _layer(case: Case) -> Row:
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

    layer = Mamba2Mixer(mamba2_config(case), layer_idx=0).to("cuda", torch.bfloat16)
    hidden = torch.randn(case.batch, case.seqlen, layer.hidden_size, device="cuda", dtype=torch.bfloat16)
    leaves, row = [hidden.requires_grad_(), *layer.parameters()], {"case": case.name}

    def projections(hidden: torch.Tensor) -> Any:
        return layer.out_proj(layer.in_proj(hidden)[..., : layer.intermediate_size])

    def train() -> Any:
        return torch.autograd.grad(layer(hidden), leaves, hidden.detach())

    with torch.no_grad():
        expected = layer.eval()(hidden[:1, :512]).double()
        row["projections alone us"] = wall_microseconds(partial(projections, hidden))
    with adapter_enabled(transformers_adapter):
        with torch.no_grad():
            oracle.require_close("the layer", layer(hidden)[:1, :512], expected, None, AGREEMENT)
            row["prefill us"] = wall_microseconds(partial(layer, hidden))
        layer.train()
        return row | {"training us": wall_microseconds(train), "peak MiB": peak_mebibytes(train)}


def layer(cases: list[Case]) -> list[Measurement]:
    return [partial(_layer, case) for case in cases if case.name in LAYER_CASES]
