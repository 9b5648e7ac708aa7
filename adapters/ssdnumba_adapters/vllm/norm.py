"""The layer's gated norm in one pass. It lies inside vLLM's compiled graph, so decode takes it too."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.mamba_mixer2 import Mixer2RMSNormGated
from vllm.utils.torch_utils import direct_register_custom_op

import ssdnumba
from ssdnumba_adapters.vllm.self_check import differ, random_on


def _gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, group_size: int) -> Tensor:
    y: Tensor = ssdnumba.rmsnorm(x, weight, z=gate, eps=eps, group_size=group_size)
    return y


direct_register_custom_op("ssdnumba_gated_norm", _gated_norm, fake_impl=lambda x, *_: x.new_empty(x.shape))


class NormOnSsdnumba(Mixer2RMSNormGated):
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if keywords or len(arguments) != 2:
            return super().forward(*arguments, **keywords)
        return torch.ops.vllm.ssdnumba_gated_norm(*arguments, self.weight, self.variance_epsilon, self.group_size)


def obstacle(layer: Any, config: Any) -> str | None:
    """Why this layer's norm should stay vLLM's, if so. The last check compares results."""
    norm = layer.norm
    if type(norm) is not Mixer2RMSNormGated:
        return f"it is a {type(norm).__name__}"
    if not norm.use_rms_norm:
        return "it is only a gate"
    if norm.n_groups % norm.tp_size:
        return "its groups span several GPUs"
    if config.quant_config is not None:
        return "vLLM may fuse it with the quantisation that follows"
    random, dtype, stand_in = random_on(norm.weight.device), norm.weight.dtype, copy.copy(norm)
    vars(stand_in)["weight"] = random(norm.weight.shape, dtype)
    inner, rest = layer.tped_intermediate_size, layer.tped_conv_size + layer.tped_dt_size
    x, gate = random((5, inner), dtype), random((5, inner + rest), dtype)[:, :inner]
    x[:, : inner // 3] *= 4  # or any grouping would give much the same
    if x.is_cuda:
        call = partial(ssdnumba.explain, ssdnumba.rmsnorm, weight=stand_in.weight, group_size=norm.group_size)
        ssdnumba.precompile(like=[call(x, z=gate), call(x[:1], z=gate[:1])], device=x.get_device())
    differs = differ(NormOnSsdnumba.forward(stand_in, x, gate), stand_in.forward_native(x, gate))
    return "it and ssdnumba differ" if differs else None
