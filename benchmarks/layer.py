"""`transformers` under `enable()`: one Mamba2 layer with its projections, and a whole model."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from benchmarks import oracle
from benchmarks.cases import Case
from benchmarks.report import Measurement, Row
from benchmarks.timing import peak_mebibytes
from ssdnumba_adapters import transformers as adapter

AGREEMENT = 2e-2  # the layer's own code rounds dt to bfloat16
LAYER_CASES = "mamba2-370m", "mamba2-2.7b"


def _config(nheads: int, **more: Any) -> Any:
    from transformers import Mamba2Config

    torch.manual_seed(0)
    return Mamba2Config(hidden_size=32 * nheads, num_heads=nheads, head_dim=64, state_size=128, n_groups=1, **more)


@contextlib.contextmanager
def adapter_enabled() -> Iterator[None]:
    adapter.enable()
    try:
        yield
    finally:
        adapter.disable()


def _wall_microseconds(call: Callable[[], object], calls: int = 14) -> float:
    """Eager code may be bound by the host, so this is the time between calls in a loop."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(calls)]
    for event in events:
        call()
        event.record()
    torch.cuda.synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, events[2:], events[3:]))) * 1e3


def _layer(case: Case) -> Row:
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

    layer = Mamba2Mixer(_config(case.nheads), layer_idx=0).to("cuda", torch.bfloat16)
    hidden = torch.randn(case.batch, case.seqlen, 32 * case.nheads, device="cuda", dtype=torch.bfloat16)
    leaves, row = [hidden.requires_grad_(), *layer.parameters()], {"case": case.name}

    def projections(hidden: torch.Tensor) -> Any:
        return layer.out_proj(layer.in_proj(hidden)[..., : layer.intermediate_size])

    def train() -> Any:
        return torch.autograd.grad(layer(hidden), leaves, hidden.detach())

    with torch.no_grad():
        expected = layer.eval()(hidden[:1, :512]).double()
        row["projections alone us"] = _wall_microseconds(partial(projections, hidden))
    with adapter_enabled():
        with torch.no_grad():
            oracle.require_close("the layer", layer(hidden)[:1, :512], expected, None, AGREEMENT)
            row["prefill us"] = _wall_microseconds(partial(layer, hidden))
        layer.train()
        return row | {"training us": _wall_microseconds(train), "peak MiB": peak_mebibytes(train)}


def _model(tokens: int, checkpointed: bool) -> Row:
    """mamba2-370m's forward, loss and backward. The memory counts the weights too."""
    from transformers import Mamba2ForCausalLM

    with torch.device("cuda"):
        config = _config(32, num_hidden_layers=48, vocab_size=50288, tie_word_embeddings=True, use_cache=False)
        model, ids = Mamba2ForCausalLM(config).bfloat16().train(), torch.randint(50288, (8, tokens))
    if checkpointed:
        model.gradient_checkpointing_enable()

    def train() -> None:
        model.zero_grad()
        model(ids, labels=ids).loss.backward()

    with adapter_enabled():
        torch.cuda.reset_peak_memory_stats()
        took = _wall_microseconds(train, calls=6)
    if not all(parameter.grad.isfinite().all() for parameter in model.parameters()):
        raise AssertionError("a gradient is not finite")
    peak = torch.cuda.max_memory_allocated() / 2**30
    return {"tokens": f"8 x {tokens}", "checkpointed": checkpointed, "step ms": took / 1e3, "peak GiB": peak}


def layer(cases: list[Case]) -> list[Measurement]:
    return [partial(_layer, case) for case in cases if case.name in LAYER_CASES]


def model(_: list[Case]) -> list[Measurement]:
    return [partial(_model, 4096, checkpointed=True), partial(_model, 2048, checkpointed=False)]
