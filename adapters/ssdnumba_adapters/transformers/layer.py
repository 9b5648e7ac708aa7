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

Parameters = dict[str, Any]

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

    def parameters_of(self, layer: Any) -> Parameters:
        """The mixer's arguments."""
        convolution = layer.conv1d
        return {
            "conv_weight": convolution.weight, "conv_bias": convolution.bias, "activation": layer.activation,
            "A": layer.A_log, "A_is_log": True, "D": layer.D, "dt_bias": layer.dt_bias,
            "dt_limit": layer.time_step_limit, "headdim": layer.head_dim, "ngroups": layer.n_groups,
            **self.norm_options(self.norm_of(layer)),
        }  # fmt: skip

    def parameters_or_obstacle(self, layer: Any, device: torch.device) -> Parameters | str:
        """An obstacle says why the call must go through the layer's own code."""
        if not is_plain(layer._modules.get("conv1d"), torch.nn.Conv1d):
            return "its conv1d has been wrapped, hooked or replaced"
        if (norm := self.norm_of(layer)) is not None and not is_plain(norm, self.norm_class):
            return "its norm has been wrapped, hooked or replaced"
        if has_global_hooks():
            return "there are hooks on every module"
        if is_kernelized(layer):
            return "it runs kernels from the hub"
        parameters = self.parameters_of(layer)
        weight, norm_weight = parameters["conv_weight"], parameters.get("norm_weight")
        if weight.device != device or (norm_weight is not None and norm_weight.device != device):
            return "its weights are offloaded"
        return (
            _changed(self.functions)
            or against_convolution(weight, parameters["activation"])
            or beyond_kernels(weight, norm_weight, parameters["A"])
            or parameters
        )

    def takes(self, cache: Any, index: int) -> bool:
        """Whether the cache would do only what `_mix` does for it."""
        if type(cache).__module__ != _CACHES or type(states := cache.layers[index]).__module__ != _CACHES:
            return False
        of_cache, of_states = cache.__dict__, states.__dict__
        for _, name, _ in self.cache_methods:
            if name in of_cache or (name in of_states and callable(of_states[name])):
                return False
        return not (states.record_past or _changed(self.cache_methods))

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
        parameters: Parameters,
        hidden_states: Tensor,
        cache: Any,
        index: int,
        mask: Tensor | None,
        seq_idx: Tensor | None,
    ) -> Any:
        """`index` is the layer's in the cache."""
        dtype, (batch, tokens, _) = hidden_states.dtype, hidden_states.shape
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
        y = _mix(layer, zxbcdt, parameters, cache, index, marks)
        return layer.out_proj(y if y.dtype == dtype or torch.is_autocast_enabled(y.device.type) else y.to(dtype))


def _mix(layer: Any, zxbcdt: Tensor, parameters: Parameters, cache: Any, index: int, marks: dict[str, Tensor]) -> Any:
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
        parameters = fusion.parameters_or_obstacle(self, hidden_states.device)
        if (
            isinstance(parameters, str)
            or (cache is not None and not fusion.takes(cache, index))
            or (mask is not None and mask.requires_grad)
        ):
            return original(self, hidden_states, *arguments, **keywords)
        if (seq_idx := keywords.get("seq_idx")) is not None:
            give_receipt(keywords, CONVOLUTION, SCAN)
        return fusion.run(self, parameters, hidden_states, cache, index, mask, seq_idx)

    return forward
