"""When the plug-in takes a layer, and when it steps aside: `make test-vllm`.

These have vLLM's own loader, layer and metadata builder, and its kernels under Triton's interpreter, on the CPU.
"""

import functools
import os
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import ssdnumba
from ssdnumba import reference
from tests.torch_inputs import assert_near

with mock.patch.dict(os.environ, VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES=""):
    pytest.importorskip("vllm")
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpretedFunction
    from vllm import config, distributed, forward_context, plugins
    from vllm.platforms import current_platform

    with mock.patch.object(type(current_platform), "is_cpu", return_value=False):  # or it swaps its kernels
        from vllm.model_executor.layers.mamba.ops import causal_conv1d, ssd_combined  # noqa: F401
    from vllm.model_executor.layers.mamba import mamba_mixer2

    from ssdnumba_adapters.vllm import layer as plugin
    from ssdnumba_adapters.vllm import prefill, self_check

HEADS, HEADDIM, GROUPS, DSTATE, HIDDEN = 2, 16, 2, 16, 24
INNER, THEIRS = HEADS * HEADDIM, mamba_mixer2.MambaMixer2


def launch(kernel, grid):
    """The convolution's grid writes into its arguments, which the interpreter would pass on."""
    apart = (lambda arguments: grid(dict(arguments))) if callable(grid) else grid
    return functools.partial(kernel.run, grid=apart, warmup=False)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    with (
        mock.patch.dict(os.environ, SSDNUMBA_VLLM="1", VLLM_PLUGINS="ssdnumba", GLOO_SOCKET_IFNAME="lo"),
        mock.patch.dict(os.environ, TRITON_INTERPRET="1"),
        mock.patch.object(Autotuner, "prune_configs", lambda self, _: self.configs[:1]),
        mock.patch.object(InterpretedFunction, "__getitem__", launch),
        mock.patch.object(Autotuner, "_bench", return_value=[1.0]),
        mock.patch.object(torch.accelerator, "device_index"),
        mock.patch.object(THEIRS, "_warmup_ssd_kernels"),
    ):
        plugins.load_general_plugins()
        settings = config.VllmConfig(device_config=config.DeviceConfig("cpu"))
        with config.set_current_vllm_config(settings):
            store = f"file://{tmp_path_factory.mktemp('vllm')}/store"
            distributed.init_distributed_environment(1, 0, store, 0, "gloo")
            distributed.initialize_model_parallel(1)
            settings.model_config = SimpleNamespace(get_mamba_chunk_size=lambda: 16, dtype=torch.float32)
            yield settings


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(plugin.logger, "handlers", [caplog.handler])
    plugin._log_once.cache_clear()
    return caplog


def new_layer(settings, **options):
    settings.compilation_config.static_forward_context.clear()
    sizes = HIDDEN, DSTATE, 4, INNER, True, False, GROUPS, HEADS, HEADDIM
    with mock.patch.object(settings, "model_config", None):
        layer = THEIRS(*sizes, cache_config=settings.cache_config, prefix="mixer", **options)
    layer.model_config = settings.model_config
    for parameter in layer.requires_grad_(False).parameters():
        parameter.normal_(0, 0.3)
    layer.A.uniform_(-0.1, -0.01)
    layer.in_proj.cpu_linear = layer.out_proj.cpu_linear = torch.nn.functional.linear  # as loading would set them
    return layer


def call(function, settings, metadata, *arguments):
    context = forward_context.create_forward_context(metadata and {"mixer": metadata}, settings)
    with forward_context.override_forward_context(context), torch.inference_mode():
        return function(*arguments)


def started(layer, settings):
    """After the engine's first run."""
    call(layer, settings, None, torch.randn(3, HIDDEN))
    return layer


@pytest.mark.parametrize("use_replayssm", [False, True])
def test_it_takes_a_layer_and_computes_the_mixer(settings, log, use_replayssm, monkeypatch):
    monkeypatch.setattr(settings.cache_config, "use_replayssm", use_replayssm)
    layer = started(new_layer(settings), settings)
    assert layer.takes_prefills, log.text
    assert settings.additional_config["ssdnumba"] == "norm"
    metadata = replace(self_check._metadata(layer, settings), num_decode_tokens=0)
    shapes = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    layer.kv_cache = [torch.zeros(self_check.PAGES, *shape, dtype=dtype) for shape, dtype in shapes]
    if "_replayssm_ring_start" in vars(layer):
        layer._replayssm_ring_start = torch.zeros(self_check.PAGES, dtype=torch.int32)
    hidden = torch.randn(metadata.num_prefill_tokens, HIDDEN)
    with mock.patch.object(THEIRS, "conv_ssm_forward"), mock.patch.object(ssdnumba, "rmsnorm", wraps=ssdnumba.rmsnorm):
        y = call(layer, settings, metadata, hidden)
        assert ssdnumba.rmsnorm.called
    want = reference.mixer(
        hidden[None] @ layer.in_proj.weight.T, layer.conv_weights, layer.conv1d.bias, layer.A, headdim=HEADDIM,
        ngroups=GROUPS, D=layer.D, dt_bias=layer.dt_bias, norm_weight=layer.norm.weight,
        cu_seqlens=metadata.query_start_loc_p,
    )[0]  # fmt: skip
    assert_near(y, torch.from_numpy(want[0]) @ layer.out_proj.weight.T.double(), torch.float32, "outputs")


def test_the_null_block_and_the_room_for_drafts_stay_as_they_are(settings):
    layer = started(new_layer(settings), settings)
    metadata = replace(self_check._metadata(layer, settings), num_decode_tokens=0)
    metadata.state_indices_tensor_p[1:] = 0
    metadata.checkpoint_meta.checkpoint_offsets[1] = 1  # into the null block
    layer.num_spec = 2
    layer.kv_cache = [torch.full((self_check.PAGES, *shape), torch.nan) for shape in layer.get_state_shape()]
    real, hidden = metadata.query_start_loc_p[1], torch.randn(metadata.num_prefill_tokens, HIDDEN)
    y = call(layer, settings, metadata, hidden)
    assert y.isfinite().all() and y[:real].all()
    conv_states, states = layer.kv_cache
    conv_states = conv_states if prefill.is_conv_state_dim_first() else conv_states.mT
    for pages in conv_states[..., :3], states:
        assert pages[[2, 4]].isfinite().all() and pages[[0, 1, 3, 5]].isnan().all()
    assert conv_states.shape[2] == 5 and conv_states[..., 3:].isnan().all()


def test_a_steps_indices_are_made_once(settings):
    layer = started(new_layer(settings), settings)
    with mock.patch.object(prefill, "run_prefills"), mock.patch.object(prefill, "sequences_of") as sequences_of:
        metadata = self_check._metadata(layer, settings)
        for _ in range(2):
            call(lambda: [layer.conv_ssm_forward(None, None) for _ in range(5)], settings, metadata)
    assert sequences_of.call_count == 2


def with_a_limit_on_dt(scan):
    return lambda *arguments, **keywords: scan(*arguments, **keywords | {"dt_limit": (0.0, 0.1)})


def with_one_more_write(forward):
    return lambda layer, *arguments, **keywords: (
        forward(layer, *arguments, **keywords),
        layer.kv_cache[1][-1:].zero_(),
    )


CHANGES = {  # that a later release might make
    "differ in the state, the output": (mamba_mixer2, "mamba_chunk_scan_combined_varlen", with_a_limit_on_dt),
    "differ in the state\n": (THEIRS, "conv_ssm_forward", with_one_more_write),
    "failed with ZeroDivisionError": (self_check, "CommonAttentionMetadata", lambda _: lambda **_: 1 / 0),
    "its state has 8 bits": (THEIRS, "get_state_dtype", lambda _: lambda _: (torch.float32, torch.int8)),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_it_steps_aside_and_says_why(settings, log, reason, monkeypatch):
    owner, name, change = CHANGES[reason]
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    layer = started(new_layer(settings), settings)
    assert layer.takes_prefills is False and reason in log.text
    with mock.patch.object(THEIRS, "conv_ssm_forward") as theirs:
        call(layer, settings, SimpleNamespace(num_prefills=1), torch.randn(3, HIDDEN))
    assert theirs.called


def test_so_it_does_for_a_projection_without_z(settings, log):
    layer = new_layer(settings)
    with mock.patch.object(THEIRS, "conv_ssm_forward"):
        call(layer.conv_ssm_forward, settings, None, torch.ones(3, layer.tped_conv_size + HEADS), torch.ones(3, INNER))
    assert layer.takes_prefills is False and "its input projection is split" in log.text


def test_and_for_a_ring_that_it_would_not_empty(settings, log, monkeypatch):
    monkeypatch.setattr(settings.cache_config, "use_replayssm", True)
    monkeypatch.setattr(prefill, "empty_rings", lambda *_: None)
    layer = started(new_layer(settings), settings)
    assert layer.takes_prefills is not hasattr(layer, "_plans_replayssm_decode")  # 0.33 counts on the host


@pytest.mark.parametrize("reason", ["it is only a gate", "it and ssdnumba differ", "quantisation"])
def test_a_norm_that_is_not_ours_stays(settings, log, reason, monkeypatch):
    norm = mamba_mixer2.Mixer2RMSNormGated
    if reason == "quantisation":
        monkeypatch.setattr(settings, "quant_config", object())
    elif "differ" in reason:  # one group in place of two
        monkeypatch.setattr(norm, "forward_native", lambda self, x, gate: ssdnumba.rmsnorm(x, self.weight, z=gate))
    assert type(new_layer(settings, use_rms_norm="gate" not in reason).norm) is norm
    assert reason in log.text
