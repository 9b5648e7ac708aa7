"""The families of models that have Mamba-2 layers, each with the sizes of a tiny one."""

import importlib
from dataclasses import dataclass
from types import ModuleType
from typing import Any


@dataclass(frozen=True, eq=False)
class Family:
    name: str  # its `model_type`
    prefix: str  # of its classes' names
    layer_name: str
    tiny: dict[str, Any]
    has_attention: bool = True

    @property
    def module(self) -> ModuleType:
        return importlib.import_module(f"transformers.models.{self.name}.modeling_{self.name}")

    @property
    def layer(self) -> Any:
        return getattr(self.module, self.layer_name)

    @property
    def stack(self) -> Any:
        return getattr(self.module, f"{self.prefix}Model")

    @property
    def heads(self) -> list[Any]:
        return [each for name, each in vars(self.module).items() if name.startswith(f"{self.prefix}For")]

    @property
    def plain_norm(self) -> Any:
        return getattr(self.module, f"{self.prefix}RMSNorm")

    @property
    def norm_name(self) -> str:
        """Of the gated norm's class, which one family may take from another."""
        names = [name for name in vars(self.module) if name.endswith("RMSNormGated")]
        if len(names) != 1:
            raise AttributeError(f"{self.module.__name__} has {len(names)} gated norms")
        return names[0]

    def tiny_config(self) -> Any:
        return self.stack.config_class(**self.tiny)


_ALL = {
    "vocab_size": 8,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_HYBRID = _ALL | {"intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
_MIXER = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_d_state": 6, "mamba_chunk_size": 4}

FAMILIES = (
    Family(
        "mamba2", "Mamba2", "Mamba2Mixer",
        _ALL | {"num_heads": 4, "head_dim": 8, "n_groups": 2, "state_size": 6, "chunk_size": 4}, has_attention=False,
    ),
    Family("bamba", "Bamba", "BambaMixer", _HYBRID | _MIXER | {"attn_layer_indices": [1]}),
    Family(
        "granitemoehybrid", "GraniteMoeHybrid", "GraniteMoeHybridMambaLayer",
        _HYBRID | _MIXER | {"layer_types": ["mamba", "attention"], "num_local_experts": 0}
        | {"shared_intermediate_size": 16},
    ),
    Family("falcon_h1", "FalconH1", "FalconH1Mixer", _HYBRID | _MIXER | {"mamba_d_ssm": 32, "mamba_rms_norm": True}),
    Family(
        "zamba2", "Zamba2", "Zamba2MambaMixer",
        _HYBRID | {"layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 4, "mamba_ngroups": 2}
        | {"mamba_d_state": 6, "chunk_size": 4},
    ),
    Family(
        "nemotron_h", "NemotronH", "NemotronHMamba2Mixer",
        _HYBRID | {"layers_block_type": ["mamba", "attention"], "head_dim": 8, "mamba_num_heads": 4}
        | {"mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 6, "chunk_size": 4},
    ),
)  # fmt: skip
