"""mamba-ssm's layers and Megatron's under `enable()`, where those packages are installed."""

import importlib.util
import sys
from unittest import mock

import pytest
import torch

from benchmarks import oracle
from ssdnumba import PlatformError
from ssdnumba.accuracy import MIXER_BOUNDS
from ssdnumba.dtypes import FLOAT32
from ssdnumba.runtime.torch_views import torch_dtypes
from ssdnumba_adapters import mamba_ssm as adapter
from ssdnumba_adapters.mamba_ssm import step
from tests.adapters.test_layer_functions import everywhere

SIZES = {"headdim": 32, "ngroups": 2}
every_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


@pytest.fixture
def enabled():
    if importlib.util.find_spec("mamba_ssm") is None:
        pytest.skip("mamba-ssm is not installed")
    adapter.enable()
    yield
    adapter.disable()


def exact_mixer(layer, p, hidden):
    """The projection is rounded, as the mixer gets it."""
    zxbcdt = hidden @ p["in_proj.weight"].T
    zxbcdt = zxbcdt + (zxbcdt.to(layer.in_proj.weight.dtype) - zxbcdt).detach()
    weight, bias = (p.get(f"conv1d.{name}", p.get(f"conv1d_{name}")) for name in ("weight", "bias"))
    tensors = {"zxbcdt": zxbcdt, "conv_weight": weight[:, 0], "conv_bias": bias, "D": p["D"]}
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
@pytest.mark.parametrize("fused", [True, False])
def test_mamba2_simple_trains(fused):
    from mamba_ssm.modules.mamba2_simple import Mamba2Simple

    torch.manual_seed(0)
    layer = Mamba2Simple(256, d_state=64, **SIZES, use_mem_eff_path=fused, device="cuda")
    layer.norm.group_size = 512 // SIZES["ngroups"]  # as its fused path has it
    check(layer, layer, [600])


def check_outputs(layer, hidden, got):
    """In 40 spans of tokens, so that a late drift shows."""
    want = exact_mixer(layer, {name: each.double() for name, each in layer.named_parameters()}, hidden.double())
    got, want = (each.unflatten(1, (40, -1)) for each in (got, want))
    oracle.require_close("y", got, want, 1, MIXER_BOUNDS[torch_dtypes()[hidden.dtype]].outputs)


@pytest.mark.gpu
@pytest.mark.usefixtures("enabled")
@pytest.mark.parametrize(("dtype", "seqlen"), [(torch.float32, 40), (torch.bfloat16, 2000)], ids=str)
@torch.no_grad()
def test_mamba2_decodes_without_drift(dtype, seqlen):
    layer, hidden = mamba2(dtype), torch.randn(2, seqlen, 256, device="cuda", dtype=dtype)
    layer.A_log -= 5  # a long memory
    cache = mock.Mock(seqlen_offset=0, key_value_memory_dict={})
    parts = [layer(hidden[:, :36], inference_params=cache)]
    for cache.seqlen_offset in range(36, seqlen):
        parts.append(layer(hidden[:, cache.seqlen_offset, None], inference_params=cache))
    assert cache.key_value_memory_dict[0][1].dtype == torch.float32
    check_outputs(layer, hidden, torch.cat(parts, 1))


@pytest.mark.gpu
@pytest.mark.usefixtures("enabled")
def test_generation_in_a_cuda_graph_has_float32_states():
    from mamba_ssm.models.config_mamba import MambaConfig
    from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel

    torch.manual_seed(0)
    layers = {"layer": "Mamba2", "d_state": 64, **SIZES}
    config = MambaConfig(d_model=256, n_layer=2, vocab_size=64, ssm_cfg=layers)
    model, prompt = MambaLMHeadModel(config, device="cuda", dtype=torch.bfloat16), torch.randint(64, (2, 9)).cuda()
    options = {"max_length": 20, "return_dict_in_generate": True, "output_scores": True}
    eager, replayed = (torch.stack(model.generate(prompt, cg=cg, **options).scores) for cg in (False, True))
    states = model._decoding_cache.inference_params.key_value_memory_dict.values()
    assert [state.dtype for _, state in states] == [torch.float32] * 2
    assert torch.equal(eager, replayed)


def language_model(device, **changes):
    from mamba_ssm.models.config_mamba import MambaConfig
    from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel

    torch.manual_seed(0)
    layers = {"layer": "Mamba2", "d_state": 64, **SIZES} | changes.pop("ssm_cfg", {})
    model = MambaLMHeadModel(
        MambaConfig(d_model=256, n_layer=2, vocab_size=64, ssm_cfg=layers, **changes), device=device
    )
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(parameter, 1, 0.3)
    return model


def exact_logits(model, ids):
    """And the parameters in float64."""
    p = {name: each.detach().double().requires_grad_() for name, each in model.backbone.named_parameters()}
    total = p["embedding.weight"][ids]
    for index, block in enumerate(model.backbone.layers):
        of_mixer = {name: p[f"layers.{index}.mixer.{name}"] for name, _ in block.mixer.named_parameters()}
        hidden = torch.nn.functional.rms_norm(total, [256], p[f"layers.{index}.norm.weight"], 1e-5)
        total = total + exact_mixer(block.mixer, of_mixer, hidden)
    return torch.nn.functional.rms_norm(total, [256], p["norm_f.weight"], 1e-5) @ p["embedding.weight"].T, p


@pytest.fixture
def without_triton(enabled, monkeypatch):
    import triton

    for kind in (triton.runtime.JITFunction, triton.runtime.Autotuner):
        monkeypatch.setattr(kind, "run", mock.Mock(side_effect=NotImplementedError("a Triton kernel")))


def decoded(model, ids):
    cache = mock.Mock(seqlen_offset=0, key_value_memory_dict={})
    parts = [model(ids[:, :60], inference_params=cache).logits]
    for cache.seqlen_offset in range(60, ids.shape[1]):
        parts.append(model(ids[:, cache.seqlen_offset, None], inference_params=cache).logits)
    return torch.cat(parts, 1)


@everywhere
@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize("fused_add_norm", [True, False])
def test_a_whole_model_trains_and_decodes_without_triton(device, fused_add_norm):
    model, ids = language_model(device, fused_add_norm=fused_add_norm), torch.randint(64, (2, 70), device=device)
    got, (want, exact), bounds = model(ids).logits, exact_logits(model, ids), MIXER_BOUNDS[FLOAT32]
    oracle.require_close("the logits", got.detach(), want.detach(), None, bounds.outputs)
    for logits in (got, want):
        logits.logsumexp(-1).sum().backward()
    for name, parameter in model.backbone.named_parameters():
        oracle.require_close(f"the gradient of {name}", parameter.grad, exact[name].grad, None, bounds.gradients)
    with torch.no_grad():
        oracle.require_close("the steps", decoded(model, ids)[:, 60:], want[:, 60:], None, bounds.outputs)


@everywhere
@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize("changes", [{}, {"rmsnorm": False}, {"norm_before_gate": True}], ids=str)
@torch.no_grad()
def test_a_step_is_one_call_unless_its_norm_is_hooked(device, changes):
    model, ids = language_model(device, ssm_cfg=changes), torch.randint(64, (2, 63), device=device)
    with mock.patch.object(step, "mixer_step", wraps=step.mixer_step) as fused:
        got = decoded(model, ids)
        assert fused.call_count == 6
        hook = torch.nn.modules.module.register_module_forward_hook(lambda *_: None)
        try:
            want = decoded(model, ids)
        finally:
            hook.remove()
        assert fused.call_count == 6
    oracle.require_close("the steps", got[:, 60:], want[:, 60:].double(), None, 1e-5)


@pytest.mark.gpu
@pytest.mark.usefixtures("without_triton")
def test_a_norm_with_a_mean_stays_mamba_ssms():
    with pytest.raises(NotImplementedError, match="a Triton kernel"):
        language_model("cuda", rms_norm=False)(torch.randint(64, (2, 9), device="cuda"))


@pytest.fixture
def one_rank(enabled, tmp_path):
    core = pytest.importorskip("megatron.core")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    core.parallel_state.initialize_model_parallel()
    core.tensor_parallel.model_parallel_cuda_manual_seed(0)
    yield
    core.parallel_state.destroy_model_parallel()
    torch.distributed.destroy_process_group()


def megatron_mixer(dtype):
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.ssm.mamba_mixer import MambaMixer, MambaMixerSubmodules
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer import TransformerConfig

    torch.manual_seed(0)
    sizes = {"mamba_state_dim": 64, "mamba_head_dim": SIZES["headdim"], "mamba_num_groups": SIZES["ngroups"]}
    config = TransformerConfig(num_layers=1, hidden_size=256, num_attention_heads=1, params_dtype=dtype, **sizes)
    groups = ProcessGroupCollection.use_mpu_process_groups(required_pgs=["tp", "cp"])
    projections = MambaMixerSubmodules(ColumnParallelLinear, RowParallelLinear)
    return MambaMixer(config, projections, 256, layer_number=1, pg_collection=groups).cuda()


@pytest.mark.gpu
@pytest.mark.usefixtures("one_rank")
@every_dtype
@pytest.mark.parametrize("lengths", [[600], [300, 1, 299]], ids=str)
def test_megatron_trains(dtype, lengths):
    from megatron.core.packed_seq_params import PackedSeqParams

    layer, offsets = megatron_mixer(dtype), torch.tensor([0, *lengths], device="cuda").cumsum(0).int()
    packing = PackedSeqParams("thd", offsets, offsets) if len(lengths) > 1 else None
    check(layer, lambda hidden: layer(hidden.transpose(0, 1), packed_seq_params=packing)[0].transpose(0, 1), lengths)


@pytest.mark.gpu
@pytest.mark.usefixtures("one_rank")
@torch.no_grad()
def test_megatron_decodes():
    """Its steps are its own kernels, which must find what our prefill leaves."""
    from megatron.core.inference.contexts import StaticInferenceContext
    from megatron.core.inference.utils import InferenceMode

    layer, hidden = megatron_mixer(torch.float32).eval(), torch.randn(40, 1, 256, device="cuda")
    context, parts = StaticInferenceContext(1, 40), []
    with InferenceMode.active():
        for part in hidden.split([36, 1, 1, 1, 1]):
            context.seqlen_offset = context.sequence_len_offset  # as its stack of layers does
            parts.append(layer(part, inference_context=context)[0])
            context.sequence_len_offset += len(part)
    check_outputs(layer, hidden.transpose(0, 1), torch.cat(parts).transpose(0, 1))


_MAMBA2 = """
import torch
from mamba_ssm.ops.triton.layernorm_gated import rmsnorm_fn
causal_conv1d_fn = None
class Mamba2:
    layer_idx, step = 0, None
    def allocate_inference_cache(self, batch_size, max_seqlen, dtype=None):
        return torch.zeros(2, batch_size, dtype=dtype or torch.bfloat16).unbind()
    def _get_states_from_cache(self, inference_params, batch_size):
        return inference_params.key_value_memory_dict.setdefault(0, torch.zeros(2, 1).bfloat16().unbind())
"""
_MEGATRON = """
from mamba_ssm.ops.triton.layernorm_gated import rmsnorm_fn
causal_conv1d_fn = None
def causal_conv1d_update(x, conv_state, intermediate_conv_states=None): ...
"""


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    """Packages that bind their names as mamba-ssm and Megatron do without any compiled extension."""
    for path, text in {
        "mamba_ssm/__init__.py": "import selective_scan_cuda",
        "mamba_ssm/modules/mamba2.py": _MAMBA2,
        "mamba_ssm/modules/mamba2_simple.py": "causal_conv1d_fn = None",
        "mamba_ssm/ops/triton/layernorm_gated.py": "def rmsnorm_fn(): ...\nclass RMSNorm: forward = None",
        "mamba_ssm/ops/triton/layer_norm.py": "def layer_norm_fn(*_, **__): return 'theirs'",
        "mamba_ssm/modules/block.py": "from mamba_ssm.ops.triton.layer_norm import layer_norm_fn",
        "mamba_ssm/models/mixer_seq_simple.py": "layer_norm_fn = None",
        "megatron/__init__.py": "",
        "megatron/core/ssm/mamba_mixer.py": _MEGATRON,
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        for name in [name for name in sys.modules if name.startswith(("mamba_ssm", "megatron"))]:
            del sys.modules[name]
        yield
        adapter.disable()


@pytest.mark.usefixtures("stand_ins")
def test_enable_and_disable():
    adapter.enable()
    adapter.enable()
    modules = [sys.modules[f"mamba_ssm.modules.{name}"] for name in ("mamba2", "mamba2_simple")]
    norms, megatron = sys.modules["mamba_ssm.ops.triton.layernorm_gated"], sys.modules["megatron.core.ssm.mamba_mixer"]
    assert {module.causal_conv1d_fn for module in (*modules, megatron)} == {adapter.causal_conv1d_fn}
    assert norms.rmsnorm_fn is megatron.rmsnorm_fn is adapter.rmsnorm_fn
    norm, ones = sys.modules["mamba_ssm.modules.block"].layer_norm_fn, torch.ones(4)
    assert norm(2 * ones, ones, None, eps=0, is_rms_norm=True).equal(ones)
    assert norm(ones, ones, None) == norm(ones, ones, None, dropout_p=0.1, is_rms_norm=True) == "theirs"
    assert megatron.causal_conv1d_update.__module__ == megatron.__name__
    adapter.disable()
    assert {module.causal_conv1d_fn for module in (*modules, megatron)} == {None}
    assert norms.rmsnorm_fn.__module__ == norms.__name__


@pytest.mark.usefixtures("stand_ins")
def test_the_decode_state_is_float32_while_enabled():
    def dtypes():
        layer, cache = sys.modules["mamba_ssm.modules.mamba2"].Mamba2(), mock.Mock(key_value_memory_dict={})
        both = layer.allocate_inference_cache(1, 9, dtype=torch.bfloat16), layer._get_states_from_cache(cache, 1)
        return {tuple(state.dtype for state in states) for states in both}

    adapter.enable()
    assert dtypes() == {(torch.bfloat16, torch.float32)}
    adapter.disable()
    assert dtypes() == {(torch.bfloat16, torch.bfloat16)}


def test_enable_without_mamba_ssm_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "mamba_ssm.modules.mamba2", None)
    with pytest.raises(PlatformError, match="needs mamba-ssm"):
        adapter.enable()
