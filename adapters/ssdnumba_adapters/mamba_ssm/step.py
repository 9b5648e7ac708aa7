"""`Mamba2.step` as its two projections around one launch."""

import functools
import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ssdnumba_adapters._modules import has_global_hooks, is_plain
from ssdnumba_adapters._patches import Patches, comes_from
from ssdnumba_adapters.mamba_ssm import conv1d, norms, scan
from ssdnumba_adapters.torch import mixer_step


def step_patches(mamba2: ModuleType, gated: ModuleType) -> Patches:
    """It skips the convolution's and the scan's functions and the norm, so those must be as `enable()` left them."""
    theirs, norm_forward = mamba2.Mamba2.step, gated.RMSNorm.forward
    if not (comes_from(theirs, "mamba_ssm") and comes_from(norm_forward, "mamba_ssm")):
        return {}

    def is_unchanged(layer: Any) -> bool:
        return (
            mamba2.causal_conv1d_update is conv1d.causal_conv1d_update
            and mamba2.selective_state_update is scan.selective_state_update
            and gated.rmsnorm_fn is norms.rmsnorm_fn
            and gated.RMSNorm.forward is norm_forward
            and not has_global_hooks()
            and (not layer.rmsnorm or (is_plain(layer.norm, gated.RMSNorm) and layer.norm.bias is None))
        )

    @functools.wraps(theirs)
    def step(self: Any, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor) -> Any:
        has_mlp = self.d_ssm != self.d_inner
        if torch.is_grad_enabled() or has_mlp or hidden_states.shape[1] != 1 or not is_unchanged(self):
            return theirs(self, hidden_states, conv_state, ssm_state)
        convolution, of_norm = self.conv1d, {}
        if self.rmsnorm:
            norm = self.norm
            of_norm = {"norm_weight": norm.weight, "eps": norm.eps, "norm_before_gate": norm.norm_before_gate}
            of_norm["group_size"] = norm.group_size or self.d_ssm
        y = mixer_step(
            conv_state, ssm_state, self.in_proj(hidden_states.squeeze(1)), convolution.weight, convolution.bias,
            self.A_log, A_is_log=True, headdim=self.headdim, ngroups=self.ngroups, activation=self.activation,
            D=self.D.view(self.nheads, -1) if self.D_has_hdim else self.D, dt_bias=self.dt_bias,
            dt_limit=(-math.inf, math.inf), **of_norm,
        )  # fmt: skip
        return self.out_proj(y).unsqueeze(1), conv_state, ssm_state

    return {(mamba2.Mamba2, "step"): step}
