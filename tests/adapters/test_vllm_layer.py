"""The plug-in under vLLM's own loader, layer, metadata builder and paged states, on the CPU: `make test-vllm`."""

import math
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ssdnumba import reference
from tests.torch_inputs import assert_near

with mock.patch.dict(os.environ, VLLM_TARGET_DEVICE="cpu"):
    pytest.importorskip("vllm")
    from vllm import config, distributed, forward_context, plugins
    from vllm.model_executor.layers.mamba import mamba_mixer2, mamba_utils
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionMetadataBuilder
    from vllm.v1.kv_cache_interface import MambaSpec

HEADS, HEADDIM, GROUPS, DSTATE, BLOCK, BLOCKS = 4, 16, 2, 8, 32, 12
INNER = HEADS * HEADDIM


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    with mock.patch.dict(os.environ, SSDNUMBA_VLLM="1", VLLM_PLUGINS="ssdnumba", GLOO_SOCKET_IFNAME="lo"):
        plugins.load_general_plugins()
        settings = config.VllmConfig(device_config=config.DeviceConfig("cpu"))
        with config.set_current_vllm_config(settings):
            store = f"file://{tmp_path_factory.mktemp('vllm')}/store"
            distributed.init_distributed_environment(1, 0, store, 0, "gloo")
            distributed.initialize_model_parallel(1)
            cache = settings.cache_config
            cache.mamba_cache_mode, cache.hash_block_size, cache.cache_hit_alignment_tokens = "align", BLOCK, BLOCK
            settings.model_config = SimpleNamespace(get_mamba_chunk_size=lambda: 16, max_model_len=256)
            yield settings


@pytest.fixture(params=[0, 2], ids=["no drafts", "room for drafts"])
def layer(request, settings):
    torch.manual_seed(0)
    with mock.patch.object(settings, "model_config", None):
        layer = mamba_mixer2.MambaMixer2(
            24,
            DSTATE,
            4,
            INNER,
            True,
            False,
            GROUPS,
            HEADS,
            HEADDIM,
            cache_config=settings.cache_config,
            prefix=request.node.name,
        )
    for parameter in layer.requires_grad_(False).parameters():
        parameter.normal_(0, 0.3)
    layer.in_proj.cpu_linear = layer.out_proj.cpu_linear = torch.nn.functional.linear  # as loading would set them
    layer.A.uniform_(-0.1, -0.01)
    layer.num_spec = request.param
    conv_shape, shape = layer.get_state_shape()
    layer.pages = torch.full((BLOCKS, math.prod(conv_shape) + math.prod(shape) + 64), math.nan)
    conv_states, states, _ = layer.pages.split([math.prod(conv_shape), math.prod(shape), 64], 1)
    layer.kv_cache = conv_states.unflatten(1, conv_shape), states.unflatten(1, shape)
    return layer


def forward(layer, settings, hidden, lengths, totals, block_table):
    """`lengths` are the requests' tokens in this step, and `totals` count their earlier ones too."""
    spec = MambaSpec(
        block_size=BLOCK, shapes=layer.get_state_shape(), dtypes=(torch.float32,) * 2, mamba_cache_mode="align",
        num_prefill_checkpoint_blocks=1, prefill_checkpoint_alignment=1,
    )  # fmt: skip
    offsets, totals = torch.tensor([0, *lengths]).cumsum(0).int(), torch.tensor(totals, dtype=torch.int32)
    common = CommonAttentionMetadata(
        offsets, offsets, totals, len(lengths), sum(lengths), max(lengths), int(totals.max()),
        torch.tensor(block_table, dtype=torch.int32), torch.zeros(sum(lengths), dtype=torch.int64),
        is_prefilling=torch.tensor(lengths) > 1, seq_lens_cpu_upper_bound=totals,
    )  # fmt: skip
    metadata = Mamba2AttentionMetadataBuilder(spec, [layer.prefix], settings, torch.device("cpu")).build(0, common)
    context = forward_context.create_forward_context({layer.prefix: metadata}, settings)
    with forward_context.override_forward_context(context), torch.inference_mode():
        return layer(hidden)


def expected(layer, hidden):
    y, conv_state, state = reference.mixer(
        hidden[None] @ layer.in_proj.weight.T, layer.conv_weights, layer.conv1d.bias, layer.A, headdim=HEADDIM,
        ngroups=GROUPS, D=layer.D, dt_bias=layer.dt_bias, norm_weight=layer.norm.weight,
    )  # fmt: skip
    return (
        torch.from_numpy(y[0]) @ layer.out_proj.weight.T.double(),
        torch.from_numpy(conv_state[0]),
        torch.from_numpy(state[0]),
    )


def assert_block_holds(layer, block, hidden):
    conv_state = layer.kv_cache[0][block] if mamba_utils.is_conv_state_dim_first() else layer.kv_cache[0][block].T
    _, want_conv_state, want_state = expected(layer, hidden)
    assert_near(conv_state[:, :3], want_conv_state, torch.float32, "outputs")
    assert conv_state[:, 3:].isnan().all()
    assert_near(layer.kv_cache[1][block], want_state, torch.float32, "outputs")


def test_prefills_checkpoints_and_a_hit_in_the_prefix_cache(layer, settings):
    first, second, padding = torch.randn(75, 24), torch.randn(9, 24), torch.full((2, 24), math.nan)
    table = [[0, 5, 3], [7, 0, 0], [0, 0, 0]]  # the last request has the null block
    y = forward(layer, settings, torch.cat([first, second, padding]), [75, 9, 2], [75, 9, 2], table)
    assert_near(y[:84], torch.cat([expected(layer, each)[0] for each in (first, second)]), torch.float32, "outputs")
    for block, hidden in [(3, first), (5, first[:64]), (7, second)]:
        assert_block_holds(layer, block, hidden)
    assert layer.pages[[0, 1, 2, 4, 6, 8]].isnan().all() and layer.pages[:, -64:].isnan().all()

    layer.pages[9], third = (
        layer.pages[5],
        torch.cat([first[:64], torch.randn(11, 24)]),
    )  # as vLLM copies a cached block
    y = forward(layer, settings, third[64:], [11], [75], [[0, 5, 9]])
    assert_near(y, expected(layer, third)[0][64:], torch.float32, "outputs")
    assert_block_holds(layer, 9, third)
    assert_block_holds(layer, 5, first[:64])


def test_the_decodes_of_a_mixed_batch_go_to_vllms_kernels(layer, settings):
    """Those need a GPU, so here they only record what they get."""
    hidden, layer.num_spec = torch.randn(12, 24), 0
    with (
        mock.patch.object(mamba_mixer2, "causal_conv1d_update", side_effect=lambda x, *_, **__: x) as convolve,
        mock.patch.object(mamba_mixer2, "selective_state_update") as step,
        mock.patch.object(mamba_mixer2, "mamba_chunk_scan_combined_varlen") as their_prefill,
    ):
        y = forward(layer, settings, hidden, [1, 1, 10], [5, 8, 10], [[2], [4], [6]])
    assert_near(y[2:], expected(layer, hidden[2:])[0], torch.float32, "outputs")
    torch.testing.assert_close(convolve.call_args.args[0], (hidden[:2] @ layer.in_proj.weight.T)[:, INNER:-HEADS])
    assert step.call_args.kwargs["state_batch_indices"].tolist() == [[2], [4]]
    assert not their_prefill.called
