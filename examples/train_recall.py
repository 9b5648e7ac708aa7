"""Trains a small Mamba-2 model to recall the value that followed a key, on the GPU if there is one.

With --compare, a twin of the model trains on a plain PyTorch scan, and the two losses are printed side by side.
"""

import argparse
import copy
from collections.abc import Callable, Iterator

import torch
from rich.progress import track
from torch import Tensor, nn
from torch.nn import functional

from ssdnumba_adapters.torch import ssd

KEYS, PAIRS, WIDTH, HEADS, HEADDIM, DSTATE, BATCH = 12, 6, 48, 4, 16, 16, 32

Scan = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def our_scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor) -> Tensor:
    return ssd(x, dt, A, B, C, D=D, z=z, dt_softplus=True, return_final_state=False)[0]


def plain_scan(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Tensor) -> Tensor:
    state, outputs = x.new_zeros(()), []
    for u, step, b, c in zip(*(tensor.unbind(1) for tensor in (x, functional.softplus(dt), B, C)), strict=True):
        state = state * (step * A).exp()[..., None, None] + (step[..., None] * u)[..., None] * b[:, :, None]
        outputs.append((state * c[:, :, None]).sum(-1))
    return (torch.stack(outputs, 1) + D[:, None] * x) * functional.silu(z)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        mixed = HEADS * HEADDIM + 2 * DSTATE
        self.norm, self.into = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, HEADS * HEADDIM + mixed + HEADS)
        self.convolution, self.out = (
            nn.Conv1d(mixed, mixed, 4, padding=3, groups=mixed),
            nn.Linear(HEADS * HEADDIM, WIDTH),
        )
        self.A_log, self.D = nn.Parameter(torch.linspace(-4, 0, HEADS)), nn.Parameter(torch.ones(HEADS))

    def forward(self, hidden: Tensor, scan: Scan) -> Tensor:
        z, mixed, dt = self.into(self.norm(hidden)).split([HEADS * HEADDIM, self.convolution.in_channels, HEADS], -1)
        mixed = functional.silu(self.convolution(mixed.mT)[..., : hidden.shape[1]].mT)
        x, B, C = mixed.split([HEADS * HEADDIM, DSTATE, DSTATE], -1)
        x, z = (tensor.unflatten(-1, (HEADS, HEADDIM)) for tensor in (x, z))
        return hidden + self.out(scan(x, dt, -self.A_log.exp(), B[:, :, None], C[:, :, None], self.D, z).flatten(2))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(2 * KEYS, WIDTH), nn.ModuleList([Block(), Block()])
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, KEYS))

    def forward(self, tokens: Tensor, scan: Scan) -> Tensor:
        hidden = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden, scan)
        return self.head(hidden)


def recall_task(random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Pairs of a key and a value, then the keys again in another order. The answers are their values."""
    keys = torch.rand(BATCH, KEYS, generator=random).argsort(1)[:, :PAIRS]
    values, order = (
        torch.randint(KEYS, (BATCH, PAIRS), generator=random),
        torch.rand(BATCH, PAIRS, generator=random).argsort(1),
    )
    return torch.cat([torch.stack([keys, KEYS + values], 2).flatten(1), keys.gather(1, order)], 1), values.gather(
        1, order
    )


def losses(model: Model, scan: Scan, steps: int, device: str) -> Iterator[float]:
    model, random = copy.deepcopy(model).to(device), torch.Generator().manual_seed(0)
    optimiser = torch.optim.AdamW(model.parameters(), 5e-3)
    for _ in range(steps):
        tokens, answers = (tensor.to(device) for tensor in recall_task(random))
        loss = functional.cross_entropy(model(tokens, scan)[:, -PAIRS:].mT, answers)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--compare", action="store_true")
    flags, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = Model()
    runs = [losses(model, scan, flags.steps, device) for scan in (our_scan, plain_scan)[: 1 + flags.compare]]
    for step, found in enumerate(track(zip(*runs, strict=True), f"training on {device}", total=flags.steps), 1):
        if step == 1 or step % max(1, flags.steps // 10) == 0:
            print(f"step {step}: loss", *(f"{loss:.4f}" for loss in found))


if __name__ == "__main__":
    main()
