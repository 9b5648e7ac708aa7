"""mamba-ssm's `Mamba2` and Megatron's `MambaMixer` under `enable()`, where those packages are installed."""

import importlib.util
import sys
from unittest import mock

import pytest
import torch

from benchmarks import oracle
from ssdnumba import PlatformError
from ssdnumba.accuracy import MIXER_BOUNDS
from ssdnumba.runtime.torch_views import torch_dtypes
from ssdnumba_adapters import mamba_ssm as adapter

SIZES = {"headdim": 32, "ngroups": 2}
every_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


@pytest.fixture
def enabled():
    if (
        spec := sys.modules["mamba_ssm"].__spec__
        if "mamba_ssm" in sys.modules
        else importlib.util.find_spec("mamba_ssm")
    ) is None:
        pytest.skip("mamba-ssm is not installed")
    # Its __init__ imports compiled extensions that Mamba-2 does not need, so it is not run.
    sys.modules.setdefault("mamba_ssm", importlib.util.module_from_spec(spec))
    adapter.enable()
    yield
    adapter.disable()


def exact_mixer(layer, p, hidden):
    """The projection is rounded, as the mixer gets it."""
    zxbcdt = hidden @ p["in_proj.weight"].T
    zxbcdt = zxbcdt + (zxbcdt.to(layer.in_proj.weight.dtype) - zxbcdt).detach()
    tensors = {"zxbcdt": zxbcdt, "conv_weight": p["conv1d.weight"][:, 0], "conv_bias": p["conv1d.bias"], "D": p["D"]}
    tensors |= {"A": -p["A_log"].exp(), "dt_bias": p["dt_bias"], "norm_weight": p["norm.weight"]}
    return oracle.mixer(tensors, **SIZES) @ p["out_proj.weight"].T


def check(layer, forward, lengths):
    dtype = layer.in_proj.weight.dtype
    torch.nn.init.normal_(layer.norm.weight, 1, 0.3)
    hidden = torch.randn(1, sum(lengths), 256, device="cuda", dtype=dtype, requires_grad=True)
    ours = dict(layer.named_parameters()) | {"hidden": hidden}
    exact = {name: tensor.detach().double().requires_grad_() for name, tensor in ours.items()}
    want = torch.cat([exact_mixer(layer, exact, part) for part in exact["hidden"].split(lengths, 1)], 1)
    got, dy, bounds = forward(hidden), torch.randn_like(hidden), MIXER_BOUNDS[torch_dtypes()[dtype]]
    oracle.require_close("y", got.detach(), want.detach(), None, bounds.outputs)
    got.backward(dy)
    want.backward(dy.double())
    for name, tensor in ours.items():
        oracle.require_close(f"the gradient of {name}", tensor.grad, exact[name].grad, None, bounds.gradients)


def mamba2(dtype, **options):
    from mamba_ssm.modules.mamba2 import Mamba2

    torch.manual_seed(0)
    return Mamba2(256, d_state=64, **SIZES, layer_idx=0, device="cuda", dtype=dtype, **options)


@pytest.mark.gpu
@pytest.mark.usefixtures("enabled")
@every_dtype
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("lengths", [[600], [300, 1, 299]], ids=str)
def test_mamba2_trains(dtype, fused, lengths):
    layer = mamba2(dtype, use_mem_eff_path=fused)
    seq_idx = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None].int().cuda()
    check(layer, lambda hidden: layer(hidden, seq_idx=seq_idx if len(lengths) > 1 else None), lengths)


@pytest.mark.gpu
@pytest.mark.usefixtures("enabled")
@torch.no_grad()
def test_mamba2_decodes():
    layer, hidden = mamba2(torch.float32), torch.randn(2, 40, 256, device="cuda")
    cache = mock.Mock(seqlen_offset=0, key_value_memory_dict={})
    parts = [layer(hidden[:, :36], inference_params=cache)]
    for cache.seqlen_offset in range(36, 40):
        parts.append(layer(hidden[:, cache.seqlen_offset, None], inference_params=cache))
    want = exact_mixer(layer, {name: each.double() for name, each in layer.named_parameters()}, hidden.double())
    oracle.require_close("y", torch.cat(parts, 1), want, 1, MIXER_BOUNDS[torch_dtypes()[hidden.dtype]].outputs)


@pytest.fixture
def one_rank(enabled, tmp_path):
    core = pytest.importorskip("megatron.core")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    core.parallel_state.initialize_model_parallel()
    core.tensor_parallel.model_parallel_cuda_manual_seed(0)
    yield
    core.parallel_state.destroy_model_parallel()
    torch.distributed.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.usefixtures("one_rank")
@every_dtype
@pytest.mark.parametrize("lengths", [[600], [300, 1, 299]], ids=str)
def test_megatron_trains(dtype, lengths):
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.ssm.mamba_mixer import MambaMixer, MambaMixerSubmodules
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer import TransformerConfig

    torch.manual_seed(0)
    sizes = {"mamba_state_dim": 64, "mamba_head_dim": SIZES["headdim"], "mamba_num_groups": SIZES["ngroups"]}
    config = TransformerConfig(num_layers=1, hidden_size=256, num_attention_heads=1, params_dtype=dtype, **sizes)
    groups = ProcessGroupCollection.use_mpu_process_groups(required_pgs=["tp", "cp"])
    projections = MambaMixerSubmodules(ColumnParallelLinear, RowParallelLinear)
    layer = MambaMixer(config, projections, 256, layer_number=1, pg_collection=groups).cuda()
    offsets = torch.tensor([0, *lengths], device="cuda").cumsum(0).int()
    packing = PackedSeqParams("thd", offsets, offsets) if len(lengths) > 1 else None
    check(layer, lambda hidden: layer(hidden.transpose(0, 1), packed_seq_params=packing)[0].transpose(0, 1), lengths)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """A package that binds its names as mamba-ssm does without causal-conv1d."""
    for path, text in {
        "modules/mamba2.py": "causal_conv1d_fn = None\nmamba_split_conv1d_scan_combined = print",
        "ops/triton/layernorm_gated.py": "rmsnorm_fn = print",
        "__init__.py": "",
    }.items():
        (tmp_path / "mamba_ssm" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "mamba_ssm" / path).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        for name in [name for name in sys.modules if name.startswith(("mamba_ssm", "megatron"))]:
            del sys.modules[name]
        sys.modules["megatron.core.ssm.mamba_mixer"] = None
        yield


@pytest.mark.usefixtures("stand_in")
@pytest.mark.filterwarnings("ignore:Megatron runs without")
@pytest.mark.parametrize("imported_before", [False, True])
def test_enable_and_disable(imported_before):
    if imported_before:
        importlib.import_module("mamba_ssm.modules.mamba2")
    adapter.enable()
    adapter.enable()
    layers, norms = map(importlib.import_module, ("mamba_ssm.modules.mamba2", "mamba_ssm.ops.triton.layernorm_gated"))
    assert (layers.causal_conv1d_fn, norms.rmsnorm_fn) == (adapter.causal_conv1d_fn, adapter.rmsnorm_fn)
    adapter.disable()
    assert (layers.causal_conv1d_fn, norms.rmsnorm_fn) == (None, print)


def test_enable_without_mamba_ssm_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "mamba_ssm.modules.mamba2", None)
    with pytest.raises(PlatformError, match="needs mamba-ssm"):
        adapter.enable()
