"""A vLLM engine on a model with random weights."""

import math
import random
from pathlib import Path
from typing import Any

import torch

CONFIGS = Path(__file__).with_name("configs")


class Worker:
    """vLLM mixes it into its worker, whose methods `collective_rpc` calls."""

    def mixers(self: Any) -> list[Any]:
        return [module for module in self.get_model().modules() if hasattr(module, "conv_ssm_forward")]

    @torch.inference_mode()
    def draw_weights(self: Any) -> None:
        """vLLM's dummy weights are all near zero, so nothing would decay or matter."""
        torch.manual_seed(0)
        for name, weight in self.get_model().named_parameters():
            if name.endswith(".A"):
                weight.uniform_(-4, -0.05)
            elif name.endswith("dt_bias"):
                weight.uniform_(math.log(1e-3), math.log(0.1))
            elif "conv1d" in name:
                weight.uniform_(-0.5, 0.5)
            elif weight.ndim == 1:
                weight.uniform_(0.8, 1.2)
            elif name.endswith(("out_proj.weight", "down_proj.weight", "o_proj.weight")):
                # Smaller than the embedding, or fifty layers would amplify their rounding.
                weight.normal_(0, 0.4 * weight.numel() ** -0.5)
            else:
                weight.normal_(0, weight.shape[-1] ** -0.5)

    def parts_on_ssdnumba(self) -> list[list[bool]]:
        """For each layer: its prefill, and its norm."""
        return [
            [bool(getattr(mixer, "takes_prefills", False)), type(mixer.norm).__module__.startswith("ssdnumba")]
            for mixer in self.mixers()
        ]

    def take_prefills(self, wanted: bool) -> None:
        for mixer in self.mixers():
            mixer.takes_prefills = wanted


class Engine:
    def __init__(self, model: str, worker: type = Worker, **options: Any) -> None:
        from vllm import LLM

        self.llm = LLM(
            str(CONFIGS / model), load_format="dummy", skip_tokenizer_init=True,
            worker_extension_cls=f"{worker.__module__}.{worker.__name__}",
            gpu_memory_utilization=0.02,  # it shares the GPU. `kv_cache_memory_bytes` sizes its cache
            **options,
        )  # fmt: skip
        self.in_worker("draw_weights")
        self._random = random.Random(0)
        self._vocabulary = range(10, self.llm.llm_engine.model_config.get_vocab_size())

    def in_worker(self, method: str, *arguments: Any) -> Any:
        return self.llm.collective_rpc(method, args=arguments)[0]

    def prompt(self, length: int) -> list[int]:
        return self._random.choices(self._vocabulary, k=length)

    def generate(self, prompts: list[list[int]], tokens: int, **options: Any) -> Any:
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)
        return self.llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
