"""What the three programs share. Like them, it knows nothing of rankwise."""

import os

import torch
from transformers import GPT2Config, GPT2LMHeadModel

STEPS = 6


def model() -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def texts() -> list[dict[str, torch.Tensor]]:
    """Enough for `STEPS` batches of 4 on each of two ranks."""
    tokens = torch.randint(32, (STEPS * 8, 8), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in tokens]


def save(trained: torch.nn.Module, steps: int) -> None:
    result = {"steps": steps, "weights": trained.state_dict(), "start": model().state_dict()}
    torch.save(result, f"result-{os.environ.get('LOCAL_RANK', '0')}.pt")
