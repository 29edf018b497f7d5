"""A small language model on English text, for runs whose losses are compared.

usage: python language_model.py [STEPS]

It is a character transformer of 0.6 million parameters. The text is the language reference that
comes with Python. Everything follows from the seed, so two runs differ only in how they train.
"""

import functools
import math
import re
import sys
import time
from pydoc_data.topics import topics

import torch
from torch import nn

CONTEXT = 32
WIDTH = 128
HEADS = 4
LAYERS = 3
BATCH = 16
"""The sequences that one rank takes in a step."""
STEPS = 700
LEARNING_RATE = 3e-3
CLASSES = 95
"""The printable characters of ASCII."""
PASSAGE = 32 * CONTEXT + 1


@functools.cache
def passages() -> tuple[torch.Tensor, torch.Tensor]:
    """The passages to train on, and every twentieth, which is held out."""
    # Topics quote each other, and a paragraph must not be on both sides.
    paragraphs = (part for topic in sorted(topics) for part in topics[topic].split("\n\n"))
    text = " ".join(dict.fromkeys(re.sub(r"[^!-~]+", " ", part).strip() for part in paragraphs))
    codes = torch.tensor(list(text.encode())) - ord(" ")
    rows = codes[: len(codes) // PASSAGE * PASSAGE].view(-1, PASSAGE)
    held = torch.arange(len(rows)) % 20 == 0
    return rows[~held], rows[held]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attend(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(heads.transpose(1, 2).flatten(2))
        x = x + self.feed(x)
        return x


class Model(nn.Module):
    """Takes rows of `CONTEXT + 1` characters, and gives the mean loss in nats a character."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.characters = nn.Embedding(CLASSES, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.blocks(self.characters(rows[:, :-1]) + self.positions))
        return nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def batch(seed: int, step: int, rank: int, size: int = BATCH) -> torch.Tensor:
    """The rows that `rank` trains on in `step`."""
    rows = passages()[0]
    generator = torch.Generator().manual_seed(hash((seed, step, rank)) % 2**32)
    picked = torch.randint(len(rows), (size, 1), generator=generator)
    starts = torch.randint(PASSAGE - CONTEXT, (size, 1), generator=generator)
    return rows[picked, starts + torch.arange(CONTEXT + 1)]


def learning_rate(step: int, steps: int = STEPS) -> float:
    """Rises for a twentieth of the run, and then falls along a cosine to zero."""
    warmth = min(1.0, 20 * (step + 1) / steps)
    return LEARNING_RATE * warmth * (1 + math.cos(math.pi * step / steps)) / 2


@torch.no_grad()
def held_out_loss(model: nn.Module) -> float:
    return float(model(passages()[1].unfold(1, CONTEXT + 1, CONTEXT).flatten(0, 1)))


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, seed: int, rank: int, steps: int = STEPS
) -> None:
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(step, steps)
        optimizer.zero_grad()
        model(batch(seed, step, rank)).backward()
        optimizer.step()


def main() -> None:
    torch.set_num_threads(1)
    steps = int(sys.argv[1]) if sys.argv[1:] else STEPS
    model, start = Model(0), time.process_time()
    train(model, torch.optim.AdamW(model.parameters(), fused=True), 0, 0, steps)
    print(f"held-out loss {held_out_loss(model):.4f} after {time.process_time() - start:.1f} s")


if __name__ == "__main__":
    main()
