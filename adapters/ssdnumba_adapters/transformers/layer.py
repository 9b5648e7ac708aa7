"""The fast path: a layer as its two projections around one call of ours."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ssdnumba_adapters._modules import has_global_hooks, is_plain
from ssdnumba_adapters.torch import mixer, mixer_step
from ssdnumba_adapters.transformers.compiled import own_part
from ssdnumba_adapters.transformers.documents import give_receipt
from ssdnumba_adapters.transformers.functions import CONVOLUTION, SCAN, Function, against_convolution, beyond_kernels
from ssdnumba_adapters.transformers.originals import Binding

_CACHES = "transformers.cache_utils"


def is_kernelized(layer: Any) -> bool:
    """Whether the `kernels` package has bound one of the layer's functions to a kernel from the hub."""
    functions = layer.__dict__.get("_kernel_funcs")
    return functions is not None and any("forward" in each.__dict__ for each in functions.values())


def _changed(bindings: tuple[Binding, ...]) -> str | None:
    for owner, name, value in bindings:
        if getattr(owner, name, None) is not value:
            return f"{name} has been wrapped or replaced"
    return None


@dataclass(frozen=True)
class Fusion:
    """One family's fast path, and all that it skips, as that was when the two were compared."""

    norm_class: type[torch.nn.Module]
    of_layer: frozenset[str]  # the attributes that the tiny layer had
    of_norm: frozenset[str]
    functions: tuple[Binding, ...]
    cache_methods: tuple[Binding, ...]

    def norm_of(self, layer: Any) -> Any:
        return layer.norm if "mamba_rms_norm" not in self.of_layer or layer.mamba_rms_norm else None

    def obstacle(self, layer: Any, device: torch.device, cache: Any = None, index: int = 0) -> str | None:
        """Why this call must go through the layer's own code, if so."""
        norm, convolution = self.norm_of(layer), layer.conv1d
        if not is_plain(convolution, torch.nn.Conv1d):
            return "its conv1d has been wrapped, hooked or replaced"
        if norm is not None and not is_plain(norm, self.norm_class):
            return "its norm has been wrapped, hooked or replaced"
        if has_global_hooks():
            return "there are hooks on every module"
        if is_kernelized(layer):
            return "it runs kernels from the hub"
        weight, norm_weight = convolution.weight, None if norm is None else norm.weight
        if weight.device != device or (norm_weight is not None and norm_weight.device != device):
            return "its weights are offloaded"
        return (
            _changed(self.functions)
            or against_convolution(weight, layer.activation)
            or beyond_kernels(weight, norm_weight, layer.A_log)
            or (None if cache is None else self._against_cache(cache, index))
        )

    def _against_cache(self, cache: Any, index: int) -> str | None:
        if type(cache).__module__ != _CACHES or type(states := cache.layers[index]).__module__ != _CACHES:
            return "the cache is of another library's class"
        if states.record_past:
            return "the cache records the past"
        for _, name, _ in self.cache_methods:
            if name in cache.__dict__ or callable(states.__dict__.get(name)):
                return f"{name} has been wrapped or replaced"
        return _changed(self.cache_methods)

    def norm_options(self, norm: Any) -> dict[str, Any]:
        if norm is None:
            return {}
        weight, has = norm.weight, self.of_norm
        group_size = (
            norm.group_size if "group_size" in has else weight.shape[0] // (norm.n_groups if "n_groups" in has else 1)
        )
        return {
            "norm_weight": weight,
            "eps": norm.variance_epsilon,
            "group_size": group_size,
            "norm_before_gate": "norm_before_gate" in has and norm.norm_before_gate,
        }

    def run(
        self,
        layer: Any,
        hidden_states: Tensor,
        cache: Any,
        mask: Tensor | None,
        seq_idx: Tensor | None = None,
        index: int = 0,
    ) -> Any:
        """`index` is the layer's in the cache."""
        dtype, (batch, tokens, _), convolution = hidden_states.dtype, hidden_states.shape, layer.conv1d
        marks = {}
        if seq_idx is not None:
            marks["seq_idx"] = seq_idx.to(
                hidden_states.device, torch.int64 if seq_idx.itemsize > 4 else torch.int32
            ).expand(batch, -1)
        if mask is not None:
            hidden_states = (hidden_states * mask[:, :, None]).to(dtype)
            marks["mask"] = mask.float().expand(batch, tokens)
        zxbcdt = layer.in_proj(
            hidden_states * layer.ssm_in_multiplier if "ssm_in_multiplier" in self.of_layer else hidden_states
        )
        if "mup_vector" in self.of_layer:
            zxbcdt = (zxbcdt * layer.mup_vector).to(zxbcdt.dtype)
        parameters = {
            "conv_weight": convolution.weight, "conv_bias": convolution.bias, "activation": layer.activation,
            "A": layer.A_log, "A_is_log": True, "D": layer.D, "dt_bias": layer.dt_bias,
            "dt_limit": layer.time_step_limit, "headdim": layer.head_dim, "ngroups": layer.n_groups,
            **self.norm_options(self.norm_of(layer)),
        }  # fmt: skip
        y = _mix(layer, zxbcdt, parameters, cache, index, marks)
        return layer.out_proj(y if y.dtype == dtype or torch.is_autocast_enabled(y.device.type) else y.to(dtype))


def _mix(
    layer: Any, zxbcdt: Tensor, parameters: dict[str, Any], cache: Any, index: int, marks: dict[str, Tensor]
) -> Any:
    """It leaves in the cache what the layer would."""
    states = {}
    if cache is not None and cache.has_previous_state(index):
        conv_state, state = cache.layers[index].conv_states[0], cache.layers[index].recurrent_states[0]
        is_step = zxbcdt.shape[1] == 1
        if is_step:
            parameters["dt_limit"] = -torch.inf, torch.inf  # the layers give dt no limit in a step
        if torch.is_grad_enabled():  # the cache overwrites them before the backward
            conv_state, state = conv_state.clone(), state.clone()
        elif is_step and "mask" not in marks:
            y = mixer_step(conv_state, state, zxbcdt, **parameters)
            if hasattr(cache, "increase_count"):
                cache.increase_count(index, 0)
            return y
        states = {"initial_conv_state": conv_state, "initial_state": state}
    y, last_inputs, final = mixer(zxbcdt, **parameters, **marks, **states, return_final_state=cache is not None)
    if cache is not None:
        xBC = zxbcdt[..., layer.intermediate_size : -layer.num_heads]
        cache.update_conv_state(xBC.mT, index, conv_kernel_size=last_inputs.shape[2] + 1)
        cache.update_recurrent_state(final, index)
        if "seq_idx" in marks:  # only those of the last document
            cache.layers[index].conv_states[0][..., 1:] = last_inputs
    return y


def fused_forward(original: Function, fusion: Fusion) -> Function:
    _, _, cache_name, *_ = inspect.signature(original).parameters

    @functools.wraps(original)
    def forward(self: Any, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        named = dict(zip((cache_name, "attention_mask"), arguments, strict=False)) | keywords if arguments else keywords
        cache, mask = named.get(cache_name, named.get("cache_params")), named.get("attention_mask")
        cache, index = (None, 0) if cache is None else own_part(self, cache)
        if fusion.obstacle(self, hidden_states.device, cache, index) or (mask is not None and mask.requires_grad):
            return original(self, hidden_states, *arguments, **keywords)
        if (seq_idx := keywords.get("seq_idx")) is not None:
            give_receipt(keywords, CONVOLUTION, SCAN)
        return fusion.run(self, hidden_states, cache, mask, seq_idx, index)

    return forward
