"""A `forward` for the Mamba-2 layers of `transformers`: its two projections around one call of ours."""

import ast
import functools
import inspect
import textwrap
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ssdnumba.errors import PlatformError
from ssdnumba.spec.common import WIDTHS
from ssdnumba.spec.options import ACTIVATIONS, NO_LIMIT
from ssdnumba_adapters._conventions import resets_of
from ssdnumba_adapters._documents import Forward
from ssdnumba_adapters._twin import DIFFERENTIABLE
from ssdnumba_adapters.torch import mixer_step

# The attributes that a layer's and a norm's own `forward` may use. Any other may change the arithmetic.
_OF_A_LAYER = {
    "A_log", "D", "activation", "chunk_size", "conv1d", "conv_dim", "conv_kernel_size", "dt_bias", "head_dim",
    "in_proj", "intermediate_size", "layer_idx", "mamba_rms_norm", "mup_vector", "n_groups", "norm", "num_heads",
    "out_proj", "ssm_in_multiplier", "ssm_state_size", "time_step_limit", "training",
}  # fmt: skip
_OF_A_NORM = {"group_size", "n_groups", "norm_before_gate", "variance_epsilon", "weight"}


def _attributes_used(owner: type, known: set[str]) -> set[str]:
    methods = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(owner))))
    nodes = (node for each in methods if getattr(each, "name", "") == "forward" for node in ast.walk(each))
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self"}
    if unknown := used - known:
        raise PlatformError(f"{owner.__name__}.forward uses {', '.join(sorted(unknown))}")
    return used


def _is_plain(norm: Any, norm_class: Any, device: torch.device) -> bool:
    """Whether skipping the module loses nothing: no wrapper, no hook, and no weight that is offloaded."""
    return (
        type(norm) is norm_class
        and not (norm._forward_hooks or norm._forward_pre_hooks or norm._backward_hooks or norm._backward_pre_hooks)
        and norm.weight.device == device
    )


def _norm_options(norm: Any, used: set[str]) -> dict[str, Any]:
    own_size = len(norm.weight) // (norm.n_groups if "n_groups" in used else 1)
    return {
        "norm_weight": norm.weight,
        "eps": norm.variance_epsilon,
        "group_size": norm.group_size if "group_size" in used else own_size,
        "norm_before_gate": "norm_before_gate" in used and norm.norm_before_gate,
    }


def _mix(layer: Any, zxbcdt: Tensor, given: dict[str, Any], cache: Any, marks: dict[str, Tensor | None]) -> Any:
    """It leaves in the cache what the layer would."""
    index, states = layer.layer_idx, {}
    if cache is not None and cache.has_previous_state(index):
        conv_state, state = cache.layers[index].conv_states[0], cache.layers[index].recurrent_states[0]
        is_step = zxbcdt.shape[1] == 1
        given = given | {"dt_limit": NO_LIMIT} if is_step else given  # the layers give dt no limit in a step
        if torch.is_grad_enabled():  # the cache overwrites them before the backward
            conv_state, state = conv_state.clone(), state.clone()
        elif is_step and marks["mask"] is None:
            y = mixer_step(conv_state, state, zxbcdt[:, 0], **given)
            if hasattr(cache, "increase_count"):
                cache.increase_count(index, 0)
            return y[:, None]
        states = {"initial_conv_state": conv_state, "initial_state": state}
    inputs = {"zxbcdt": zxbcdt, "return_final_state": cache is not None}
    y, _, final = DIFFERENTIABLE["mixer"](given | marks | states | inputs)
    if cache is not None:
        xBC = zxbcdt[..., layer.intermediate_size : -layer.num_heads]
        cache.update_conv_state(xBC.mT, index, conv_kernel_size=layer.conv1d.kernel_size[0])
        cache.update_recurrent_state(final, index)
    return y


def fused_forward(module: ModuleType, layer_class: Any) -> Forward:
    """It hands a layer that one call cannot serve to the class's own `forward`."""
    norm_classes = [each for name, each in vars(module).items() if name.endswith("RMSNormGated")]
    if len(norm_classes) != 1:
        raise PlatformError(f"it has {len(norm_classes)} gated norms")
    original, norm_class, masked = layer_class.forward, norm_classes[0], module.apply_mask_to_padding_states
    of_layer, of_norm = _attributes_used(layer_class, _OF_A_LAYER), _attributes_used(norm_class, _OF_A_NORM)

    @functools.wraps(original)
    def forward(self: Any, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
        named = dict(zip(("cache", "attention_mask"), arguments, strict=False)) | keywords
        cache, mask, seq_idx = (
            named.get("cache", named.get("cache_params")),
            named.get("attention_mask"),
            named.get("seq_idx"),
        )
        norm, convolution = self.norm if "mamba_rms_norm" not in of_layer or self.mamba_rms_norm else None, self.conv1d
        if not (
            (norm is None or _is_plain(norm, norm_class, hidden_states.device))
            and convolution.weight.device == hidden_states.device
            and convolution.kernel_size[0] in WIDTHS
            and self.activation in ACTIVATIONS
            and (cache is None or not cache.layers[self.layer_idx].record_past)
        ):
            return original(self, hidden_states, *arguments, **keywords)

        hidden_states = masked(hidden_states, mask)
        zxbcdt = self.in_proj(
            hidden_states * self.ssm_in_multiplier if "ssm_in_multiplier" in of_layer else hidden_states
        )
        if "mup_vector" in of_layer:
            zxbcdt = (zxbcdt * self.mup_vector).to(zxbcdt.dtype)
        batch, tokens = zxbcdt.shape[:2]
        marks = {
            "resets": None if seq_idx is None else resets_of(seq_idx.to(zxbcdt.device).expand(batch, -1), zxbcdt),
            "mask": None if mask is None else masked(zxbcdt.new_ones(batch, tokens, 1), mask)[..., 0],
        }
        given = {
            "conv_weight": convolution.weight.squeeze(1), "conv_bias": convolution.bias, "activation": self.activation,
            "A": -self.A_log.float().exp(), "D": self.D, "dt_bias": self.dt_bias, "dt_limit": self.time_step_limit,
            "headdim": self.head_dim, "ngroups": self.n_groups,
        }  # fmt: skip
        given |= {} if norm is None else _norm_options(norm, of_norm)
        return self.out_proj(_mix(self, zxbcdt, given, cache, marks))

    return forward
