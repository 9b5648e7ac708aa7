"""The same jobs for a model of `transformers` and for one of mamba-ssm's own. Weights are random, in bfloat16."""

from functools import partial
from typing import Any

import torch

from benchmarks.cases import Case
from benchmarks.layer import mamba2_config
from benchmarks.timing import Call

VOCABULARY = 50288
LAYERS = {"mamba2-370m": 48, "mamba2-2.7b": 64}
HYBRID, HYBRID_LAYERS = "nemotron-h-8b", "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"


def tokens(*shape: int) -> torch.Tensor:
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(0)).cuda()


class Transformers:
    name = "transformers"

    def __init__(self, case: Case, layers: int | None = None) -> None:
        from transformers import AutoModelForCausalLM, NemotronHConfig

        if case.name == HYBRID:  # the default widths are this model's
            kinds = {"M": "mamba", "-": "mlp", "*": "attention"}
            torch.manual_seed(0)
            pattern = "M*"[:layers] if layers else HYBRID_LAYERS  # a cache needs attention, to know its length
            config = NemotronHConfig(layers_block_type=[kinds[each] for each in pattern])
            config.vocab_size = VOCABULARY if layers else config.vocab_size  # many processes may each hold a few layers
        else:
            layers = layers or LAYERS[case.name]
            config = mamba2_config(case, num_hidden_layers=layers, vocab_size=VOCABULARY, tie_word_embeddings=True)
        with torch.device("cuda"):
            self.model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        self._cache = "past_key_values" if case.name == HYBRID else "cache_params"

    def loss(self, ids: torch.Tensor) -> Any:
        return self.model(ids, labels=ids, use_cache=False).loss

    def prefill(self, ids: torch.Tensor) -> Any:
        return self.model(ids, use_cache=True, logits_to_keep=1)[self._cache]

    def step(self, prompt: torch.Tensor, ids: torch.Tensor) -> Call:
        """Each row continues the prompt's first."""
        cache = self.prefill(prompt)
        cache.reorder_cache(torch.zeros(len(ids), dtype=torch.int64))
        return lambda: self.model(ids, use_cache=True, **{self._cache: cache}).logits

    def generation(self, ids: torch.Tensor, count: int, static: bool) -> Call:
        cache = {"cache_implementation": "static"} if static else {}
        return partial(self.model.generate, ids, max_new_tokens=count, eos_token_id=None, do_sample=False, **cache)


class MambaSSM:
    name = "mamba-ssm"

    def __init__(self, case: Case, layers: int | None = None) -> None:
        from mamba_ssm.models.config_mamba import MambaConfig
        from mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel

        torch.manual_seed(0)
        mixer = {"layer": "Mamba2", "headdim": case.headdim, "d_state": case.dstate, "ngroups": case.ngroups}
        config = MambaConfig(
            d_model=case.nheads * case.headdim // 2,
            n_layer=layers or LAYERS[case.name],
            vocab_size=VOCABULARY,
            ssm_cfg=mixer,
        )
        self.model = MambaLMHeadModel(config, device="cuda", dtype=torch.bfloat16)

    def loss(self, ids: torch.Tensor) -> Any:
        """In float32, as that of `transformers` is."""
        logits = self.model(ids).logits
        return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), ids.roll(-1, 1).flatten())

    def prefill(self, ids: torch.Tensor) -> Any:
        from mamba_ssm.utils.generation import InferenceParams

        cache = InferenceParams(max_seqlen=ids.shape[1] + 1, max_batch_size=len(ids))
        self.model(ids, inference_params=cache, num_last_tokens=1)
        cache.seqlen_offset = ids.shape[1]
        return cache

    def step(self, prompt: torch.Tensor, ids: torch.Tensor) -> Call:
        cache = self.prefill(prompt)
        for index, states in cache.key_value_memory_dict.items():
            cache.key_value_memory_dict[index] = tuple(state[[0] * len(ids)] for state in states)
        return lambda: self.model(ids, inference_params=cache, num_last_tokens=1).logits

    def generation(self, ids: torch.Tensor, count: int, static: bool) -> Call:
        return partial(self.model.generate, ids, max_length=ids.shape[1] + count, cg=static)


Model = Transformers | MambaSSM
