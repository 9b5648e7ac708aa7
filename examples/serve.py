"""Serves a small Mamba-2 language model: continuous batching, a prefix cache, and draft tokens from one CUDA graph.

Its tokens are checked against plain generation. Without a GPU the same steps run eagerly.
"""

import random
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

import ssdnumba
from ssdnumba_adapters.torch import MixerPool

VOCABULARY, WIDTH, LAYERS, HEADS, HEADDIM, DSTATE = 256, 128, 2, 4, 64, 64
INNER, CHANNELS = HEADS * HEADDIM, HEADS * HEADDIM + 2 * DSTATE
SLOTS, CACHED_PREFIXES, STEP_TOKENS, REQUESTS = 4, 3, 4, 12
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Mix = Callable[[int, Tensor], Tensor]  # a layer's number and its projection


class Model(nn.Module):
    """With random weights, and in float32 so that no rounding decides between two tokens."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.in_projections = nn.ModuleList(nn.Linear(WIDTH, INNER + CHANNELS + HEADS) for _ in range(LAYERS))
        self.out_projections = nn.ModuleList(nn.Linear(INNER, WIDTH) for _ in range(LAYERS))
        self.mixers = [self._mixer() for _ in range(LAYERS)]

    @staticmethod
    def _mixer() -> dict[str, Any]:
        return {
            "conv_weight": torch.randn(CHANNELS, 4) / 2, "conv_bias": None, "A": -torch.rand(HEADS),
            "dt_bias": torch.full((HEADS,), -3.0), "norm_weight": torch.full((INNER,), 0.6), "headdim": HEADDIM,
        }  # fmt: skip

    def forward(self, tokens: Tensor, mix: Mix | None) -> Tensor:
        """The likeliest token after each. Without `mix` it skips its layers, which makes a cheap draft."""
        hidden = self.embedding(tokens)
        for layer in range(LAYERS if mix else 0):
            projected = self.in_projections[layer](nn.functional.rms_norm(hidden, (WIDTH,)))
            hidden = hidden + self.out_projections[layer](mix(layer, projected))
        return self.head(hidden).argmax(-1)


@dataclass
class Request:
    prefix: tuple[int, ...]  # which other requests may share
    question: list[int]
    length: int  # of the answer
    answer: list[int] = field(default_factory=list)


class Server:
    """A layer's pool has a row for each running request, and then one for each cached prefix."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.pools = [MixerPool(SLOTS + CACHED_PREFIXES, **mixer, max_tokens=STEP_TOKENS) for mixer in model.mixers]
        self.running: dict[int, Request] = {}
        self.prefixes: dict[tuple[int, ...], int] = {}
        self.reused_tokens = self.accepted_drafts = 0
        # The graph's own tensors, by slot. A row of -1 marks a slot that nobody has.
        self.rows, self.last_tokens = torch.full((SLOTS,), -1), torch.zeros(SLOTS, dtype=torch.int64)
        self.accepted, self.predicted = torch.zeros_like(self.rows), self.rows.new_zeros(SLOTS, STEP_TOKENS)
        self.replay: Callable[[], None] = self._step
        if DEVICE == "cuda":
            self._step()  # cuBLAS cannot set itself up inside a capture
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self._step()
            self.replay = graph.replay

    def _step(self) -> None:
        """Drafts some tokens, runs them all, and counts how many the model agrees with."""
        drafts = accumulate(range(STEP_TOKENS - 1), lambda token, _: self.model(token, None), initial=self.last_tokens)
        tokens = torch.stack(list(drafts), 1)
        self.predicted.copy_(self.model(tokens, lambda layer, projected: self.pools[layer].step(projected, self.rows)))
        self.accepted.copy_(1 + (tokens[:, 1:] == self.predicted[:, :-1]).cumprod(1).sum(1))
        self.last_tokens.copy_(self.predicted.gather(1, self.accepted[:, None] - 1)[:, 0])
        for pool in self.pools:
            pool.accept(self.rows, self.accepted)

    def prefill(self, requests: list[Request]) -> None:
        """One packed call. A request starts from its cached prefix, or leaves a checkpoint for the next."""
        slots = [slot for slot in range(SLOTS) if slot not in self.running][: len(requests)]
        sources, checkpoints, prompts = [self.prefixes.get(request.prefix, -1) for request in requests], [], []
        for request, source in zip(requests, sources, strict=True):
            is_new = request.prefix not in self.prefixes and len(self.prefixes) < CACHED_PREFIXES
            checkpoints.append(self.prefixes.setdefault(request.prefix, SLOTS + len(self.prefixes)) if is_new else -1)
            prompts.append(request.question if source >= 0 else [*request.prefix, *request.question])
            self.reused_tokens += len(request.prefix) if source >= 0 else 0
        offsets = [0, *accumulate(map(len, prompts))]

        def mix(layer: int, projected: Tensor) -> Tensor:
            return self.pools[layer].prefill(
                projected, slots, cu_seqlens=offsets, from_rows=sources,
                checkpoint_offsets=[len(request.prefix) for request in requests], checkpoint_rows=checkpoints,
            )  # fmt: skip

        first_tokens = self.model(torch.tensor([[token for prompt in prompts for token in prompt]]), mix)[0]
        for slot, request, stop in zip(slots, requests, offsets[1:], strict=True):
            self.running[slot], self.rows[slot], self.last_tokens[slot] = request, slot, first_tokens[stop - 1]
            request.answer.append(int(first_tokens[stop - 1]))

    def decode(self) -> None:
        self.replay()
        predicted, accepted = self.predicted.tolist(), self.accepted.tolist()
        for slot, request in list(self.running.items()):
            request.answer = (request.answer + predicted[slot][: accepted[slot]])[: request.length]
            self.accepted_drafts += accepted[slot] - 1
            if len(request.answer) == request.length:
                self.rows[slot] = -1
                del self.running[slot]


def plain_generation(model: Model, request: Request) -> list[int]:
    """One request, one token at a time."""
    states = {}

    def prefill(layer: int, projected: Tensor) -> Tensor:
        y, *states[layer] = ssdnumba.mixer(projected, **model.mixers[layer])
        return y

    def step(layer: int, projected: Tensor) -> Tensor:
        return ssdnumba.mixer_step(*states[layer], projected, **model.mixers[layer])

    tokens = [model(torch.tensor([[*request.prefix, *request.question]]), prefill)[:, -1]]
    while len(tokens) < request.length:
        tokens.append(model(tokens[-1], step))
    return torch.cat(tokens).tolist()


def random_tokens(fewest: int, most: int) -> list[int]:
    return random.choices(range(VOCABULARY), k=random.randint(fewest, most))


@torch.no_grad()
def main() -> int:
    random.seed(0)
    torch.manual_seed(0)
    torch.set_default_device(DEVICE)
    prefixes = [tuple(random_tokens(20, 200)) for _ in range(CACHED_PREFIXES + 1)]
    requests = [Request(random.choice(prefixes), random_tokens(1, 30), random.randint(5, 60)) for _ in range(REQUESTS)]
    server, waiting, steps = Server(Model()), deque(requests), 0
    while waiting or server.running:
        if arrivals := [waiting.popleft() for _ in range(min(len(waiting), SLOTS - len(server.running)))]:
            server.prefill(arrivals)
        server.decode()
        steps += 1

    wrong = sum(request.answer != plain_generation(server.model, request) for request in requests)
    print(f"served {sum(request.length for request in requests)} tokens in {steps} decode steps on {DEVICE}")
    print(
        f"{server.reused_tokens} prompt tokens came from the cache, and {server.accepted_drafts} drafts were accepted"
    )
    print(f"{wrong} of {REQUESTS} answers differ from plain generation")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
