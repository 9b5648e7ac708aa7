"""A whole `transformers` Mamba2 layer of mamba2-2.7b's sizes, with each scan."""

import contextlib
import functools
import inspect
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch._inductor.ir import ReductionHint, Scan

import ssdnumba
from benchmarks import oracle, peers
from benchmarks.cases import Case
from benchmarks.report import Measurement, Row
from benchmarks.timing import device_microseconds
from ssdnumba_adapters import transformers as adapter

BATCH, TOKENS, WIDTH = 1, 2048, 2560  # the fallback's training step needs tens of GB at this size
AGREEMENT = 2e-2  # the fallback rounds dt to bfloat16


@functools.cache
def _layer() -> tuple[Any, Any]:
    from transformers.models.mamba2 import modeling_mamba2

    torch.manual_seed(0)
    config = modeling_mamba2.Mamba2Config(
        hidden_size=WIDTH, num_heads=80, head_dim=64, state_size=128, n_groups=1, num_hidden_layers=1
    )
    return modeling_mamba2, modeling_mamba2.Mamba2Mixer(config, layer_idx=0).to("cuda", torch.bfloat16)


@contextlib.contextmanager
def _scan_of(name: str) -> Iterator[None]:
    if name == "ssdnumba":
        adapter.enable()
    # `transformers` finds mamba-ssm by itself if it can, so each contender is put in place by hand.
    module = _layer()[0]
    others = {"mamba2_split_conv1d_scan_combined": lambda *_, **__: None}
    if name == "mamba-ssm":
        others["mamba2_chunk_scan"] = torch.compiler.disable(peers.mamba_ssm().mamba_chunk_scan_combined)
    elif name == "fallback":
        others["mamba2_chunk_scan"] = inspect.unwrap(module.mamba2_chunk_scan)
    try:
        with mock.patch.multiple(module, **others):
            yield
    finally:
        adapter.disable()


def _wall_microseconds(call: Callable[[], object]) -> float | str:
    """Eager code is often bound by the host, so this is the time between calls in a loop."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(14)]
    try:
        for event in events:
            call()
            event.record()
    except torch.OutOfMemoryError:
        return "out of memory"
    torch.cuda.synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, events[3:], events[4:]))) * 1e3


def _contender(name: str) -> Row:
    layer, row = _layer()[1], {"scan": name}
    hidden = torch.randn(BATCH, TOKENS, WIDTH, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with _scan_of("fallback"), torch.no_grad():
        expected = layer(hidden).double()
    torch.compiler.reset()
    # Inductor 2.11 crashes on the fallback's cumsum if it splits it, and has no option against that.
    with _scan_of(name), mock.patch.object(Scan, "num_splits", lambda *_, **__: (ReductionHint.DEFAULT, 1)):
        for mode, run in (("eager", layer), ("compiled", torch.compile(layer))):
            with torch.no_grad():
                oracle.require_close(f"the layer with {name}", run(hidden), expected, None, AGREEMENT)
                row[f"prefill, {mode} us"] = _wall_microseconds(partial(run, hidden))
            row[f"training, {mode} us"] = _wall_microseconds(lambda run=run: run(hidden).backward(hidden.detach()))
    return row


@torch.no_grad()
def _parts(tokens: int) -> Row:
    """Device time of an eager prefill. A length that is no multiple of 8 makes the scan repack."""
    module, layer = _layer()
    hidden = torch.randn(BATCH, tokens, WIDTH, device="cuda", dtype=torch.bfloat16)
    with _scan_of("ssdnumba"), mock.patch.object(module, "mamba2_chunk_scan", wraps=module.mamba2_chunk_scan) as spy:
        layer(hidden)
    gate, mixed, _ = layer.in_proj(hidden).split([layer.intermediate_size, layer.conv_dim, layer.num_heads], -1)
    keywords = {name: spy.call_args.kwargs[name] for name in ("D", "dt_bias", "dt_softplus")}
    scan = partial(ssdnumba.ssd, *spy.call_args.args, **keywords)
    y = scan()[0].flatten(2)
    dense = partial(ssdnumba.ssd, *(tensor.contiguous() for tensor in spy.call_args.args), **keywords)
    repacks = "copy of" in str(ssdnumba.explain(*spy.call_args.args))
    whole_scan, convolution = device_microseconds([scan]), layer.conv1d
    alone = device_microseconds([dense]) if repacks else whole_scan
    convolve = partial(
        module.causal_conv1d_fn, mixed.mT, convolution.weight.squeeze(1), convolution.bias, activation="silu"
    )
    return {
        "tokens": tokens,
        "projections us": device_microseconds([lambda: (layer.in_proj(hidden), layer.out_proj(y))]),
        "convolution us": device_microseconds([convolve]),
        "norm us": device_microseconds([partial(layer.norm, y, gate)]),
        "repacking us": whole_scan - alone,
        "scan us": alone,
    }


def layer(_: list[Case]) -> list[Measurement]:
    return [partial(_contender, name) for name in ("ssdnumba", *["mamba-ssm"] * bool(peers.mamba_ssm()), "fallback")]


def layer_parts(_: list[Case]) -> list[Measurement]:
    return [partial(_parts, tokens) for tokens in (TOKENS, TOKENS - 1)]
