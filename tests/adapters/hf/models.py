"""Small random models of every family."""

import contextlib
import inspect
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
import transformers
from transformers.models.mamba2 import modeling_mamba2

from ssdnumba.runtime import call
from ssdnumba_adapters import transformers as adapter

COMMON = {"vocab_size": 64, "hidden_size": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
HYBRID = COMMON | {"num_hidden_layers": 2, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 16}
CONFIGS = {
    "Mamba2": COMMON
    | {"num_hidden_layers": 2, "num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 16, "chunk_size": 16},
    "Bamba": HYBRID | MAMBA | {"attn_layer_indices": [1]},
    "GraniteMoeHybrid": HYBRID
    | MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 32},
    "FalconH1": HYBRID | MAMBA | {"mamba_d_ssm": 64},
    "Zamba2": HYBRID
    | {
        "n_mamba_heads": 4,
        "mamba_ngroups": 2,
        "mamba_d_state": 16,
        "chunk_size": 16,
        "layers_block_type": ["mamba", "hybrid"],
    },
    "NemotronH": HYBRID
    | {
        "layers_block_type": ["mamba", "attention"],
        "head_dim": 16,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 16,
        "chunk_size": 16,
    },
}
# A model picks its kernels on import, so that comes before another test can make mamba-ssm's available.
MODELS = {family: getattr(transformers, f"{family}ForCausalLM") for family in CONFIGS}
TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 5e-2}  # relative L2 over a whole model; a wrong scan gives over 0.1

every_family = pytest.mark.parametrize("family", CONFIGS)
everywhere = pytest.mark.parametrize(
    ("device", "dtype"),
    [("cpu", torch.float32), *(pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in TOLERANCE)],
    ids=str,
)


HAS_KERNELS = "kernels" in sys.modules  # whose wrappers break the graph
CACHE = "cache" if "cache" in inspect.signature(modeling_mamba2.Mamba2Model.forward).parameters else None


def cache_name(family):
    return CACHE or ("cache_params" if family == "Mamba2" else "past_key_values")


def mixers(model):
    return [module for module in model.modules() if hasattr(module, "A_log")]


def plain_norms(model):
    return [module for module in model.modules() if type(module).__name__.endswith("RMSNorm")]


def make_model(family, device="cpu", dtype=torch.float32, attention="eager", seed=0, **changes):
    torch.manual_seed(seed)
    config = MODELS[family].config_class(**CONFIGS[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager" if family == "Mamba2" else attention
    )
    for mixer in mixers(model):  # with the default weights a wrong scan hardly moves the logits
        for name, parameter in mixer.named_parameters():
            torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.3)
    for index, norm in enumerate(plain_norms(model)):
        torch.nn.init.normal_(norm.weight, mean=1, std=0.3, generator=torch.Generator().manual_seed(index))
    return model.to(device, dtype).eval()


def remembering(model):
    """Tiny models forget so fast, and attend so weakly, that they would hide a document that leaks."""
    for name, parameter in model.named_parameters():
        if name.endswith("dt_bias"):
            parameter.detach().fill_(-2)
        elif "o_proj" in name or "v_proj" in name:
            torch.nn.init.normal_(parameter, std=0.3)
    return model


@contextlib.contextmanager
def enabled(of_norms=False):
    """Yields how often each of our operations ran: those of the plain norms, or the others."""
    counts, real = Counter(), call.run_in

    def counting(framework, operation, *rest):
        if ("rmsnorm" in operation.spec.name) == of_norms:
            counts[operation] += 1
        return real(framework, operation, *rest)

    adapter.enable()
    try:
        with mock.patch.object(call, "run_in", counting):
            yield counts
    finally:
        adapter.disable()


def batch_of(device, padded, tokens=75):
    ids = torch.randint(2, 64, (2, tokens), generator=torch.Generator().manual_seed(1)).to(device)
    mask = torch.ones_like(ids)
    mask[0, : 9 * padded] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def joined(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients.values()])


def distance(got, want):
    return float((got.double() - want.double()).norm() / want.double().norm())
