"""vLLM's `MambaMixer2`, with its prefills and its norm on our kernels. The rest of its decode stays vLLM's."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context, override_forward_context
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

from ssdnumba_adapters.vllm import logger, norm, prefill, self_check

__all__ = ["MambaMixer2", "PrefillOnSsdnumba"]

_log_once = functools.cache(logger.log)


def _passes(part: str, find_obstacle: Callable[[], str | None]) -> bool:
    try:
        reason = find_obstacle()
    except Exception as error:  # a later release may have changed anything
        logger.debug("The check of the %s failed", part, exc_info=True)
        reason = f"its check failed with {error!r}"
    if reason:
        _log_once(logging.WARNING, "ssdnumba leaves MambaMixer2's %s to vLLM: %s", part, reason)
    else:
        _log_once(logging.INFO, "MambaMixer2 runs its %s on ssdnumba", part)
    return not reason


class PrefillOnSsdnumba(MambaMixer2):
    takes_prefills: bool | None = None  # until its check

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._engine_config = get_current_vllm_config()
        _passes("norm", self._take_norm)

    def _take_norm(self) -> str | None:
        """Before the model is compiled."""
        if reason := norm.obstacle(self, self._engine_config):
            return reason
        self._engine_config.additional_config["ssdnumba"] = "norm"  # a part of the key of vLLM's compiled graphs
        self.norm.__class__ = norm.NormOnSsdnumba
        return None

    def conv_ssm_forward(self, *arguments: Any, **keywords: Any) -> Any:
        context = get_forward_context()
        metadata = context.attn_metadata.get(self.prefix) if self.takes_prefills and context.attn_metadata else None
        if metadata is not None and metadata.num_prefills:
            return self._prefill_and_decode(context, metadata, *arguments, **keywords)
        result = super().conv_ssm_forward(*arguments, **keywords)
        if self.takes_prefills is None:  # the engine's first run, in which vLLM has just tuned its own kernels
            self.takes_prefills = _passes("prefill", lambda: self._obstacle(*arguments, **keywords))
        return result

    def _obstacle(self, projected_states: Tensor, output: Tensor) -> str | None:
        if self.get_state_dtype()[1].itemsize == 1:
            return "its state has 8 bits"
        if projected_states.shape[1] != self.tped_intermediate_size + self.tped_conv_size + self.tped_dt_size:
            return "its input projection is split"
        return self_check.difference(self, self._engine_config, projected_states.dtype)

    def _prefill_and_decode(self, context: Any, metadata: Any, projected_states: Tensor, output: Tensor) -> None:
        of_this_step = vars(context).setdefault("ssdnumba", {})
        if id(metadata) not in of_this_step:
            of_this_step[id(metadata)] = prefill.Prefills.of(metadata)
        prefills = of_this_step[id(metadata)]
        prefill.run_prefills(self, projected_states, output, prefills)
        if prefills.decodes:
            with override_forward_context(replace(context, attn_metadata={self.prefix: prefills.decodes})):
                super().conv_ssm_forward(projected_states, output)
