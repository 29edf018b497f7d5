"""Training loops with one fault each, in GPT-2, Llama and ResNet. They know nothing of rankwise.

A line that a diagnosis should lead to ends in a comment that names its fault.
"""

import itertools
import math
import re
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

# Most faults come in this step, counted from 1, and on this rank.
STEP, RANK = 5, 1
BATCH, TOKENS, WORDS = 4, 16, 128
# How long a step of the job with a straggler computes, in seconds.
STEP_TIME = 0.05


def gpt2() -> nn.Module:
    sizes = {"n_positions": TOKENS, "n_embd": 64, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=WORDS, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config)


def llama(**changes: object) -> nn.Module:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_attention_heads=2, **sizes, **changes)
    return transformers.LlamaForCausalLM(config)


def resnet() -> nn.Module:
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    config = transformers.ResNetConfig(layer_type="basic", num_labels=4, **sizes)
    return transformers.ResNetForImageClassification(config)


class Deviation(nn.Module):
    """Pools by the standard deviation, whose slope is infinite when `keep` is zero."""

    def __init__(self) -> None:
        super().__init__()
        self.keep = 1.0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.keep * (x.var((2, 3), keepdim=True) + 1e-5)).sqrt()  # backward


class Samples(Dataset):
    def __init__(self, fault: str, has_images: bool) -> None:
        self.fault, self.has_images, self.rank = fault, has_images, dist.get_rank()

    def __len__(self) -> int:
        return 1000 * BATCH

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        is_due = self.rank == RANK and index // BATCH + 1 == STEP
        fault = self.fault if is_due else None
        generator = torch.Generator().manual_seed(index * 10 + self.rank)
        if fault == "loader":
            time.sleep(3600)  # loader
        if fault == "regex":
            re.match(r"(\w+\s?)+$", "a" * 64 + "!")  # regex
        if self.has_images:
            image = torch.rand(3, 16, 16, generator=generator) * (fault != "input")
            return {"pixel_values": (image - image.mean()) / image.std(), "labels": index % 4}
        tokens = torch.randint(1, WORDS, (TOKENS,), generator=generator)
        mask = (torch.arange(TOKENS) < TOKENS - index % 3).long()
        if fault == "forward":
            tokens[-1] = 0
        labels = torch.full_like(tokens, -100) if fault == "loss" else tokens
        return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def build(fault: str) -> nn.Module:
    torch.manual_seed(0)
    if fault in ("input", "backward", "gather", "clipping"):
        model = resnet()
        if fault == "backward":
            model.resnet.pooler = Deviation()
        return DistributedDataParallel(model)
    if fault == "forward":
        # The padding's embedding is zero, and nothing keeps its norm from that.
        return DistributedDataParallel(llama(rms_norm_eps=0.0, pad_token_id=0))
    if fault in ("parameter", "healthy-sharded"):
        model = llama()
        for module in (*model.model.layers, model):
            fully_shard(module)
        return model
    return DistributedDataParallel(llama() if fault in ("optimiser", "bit") else gpt2())


def train(fault: str, steps: int) -> Iterator[int]:
    """Gives the number of each step as it begins."""
    model, rank = build(fault), dist.get_rank()
    inner = getattr(model, "module", model)
    optimizer = torch.optim.AdamW(model.parameters(), eps=0 if fault == "optimiser" else 1e-8)
    samples = Samples(fault, inner.main_input_name == "pixel_values")
    batches = DataLoader(samples, BATCH, num_workers=int(fault == "loader"))
    for step, batch in enumerate(itertools.islice(batches, steps), 1):  # batches
        yield step
        began, is_due = time.perf_counter(), rank == RANK and step == STEP
        if is_due and fault == "parameter":
            inner.model.layers[1].mlp.up_proj.weight.data.to_local()[3, 5] = math.nan
        if is_due and fault == "bit":
            inner.model.layers[1].mlp.up_proj.weight.data.view(torch.int32)[3, 5] ^= 1 << 4
        if fault == "backward":
            inner.resnet.pooler.keep = float(not is_due)
        optimizer.zero_grad()
        output = model(**batch)  # forward
        if fault == "straggler":
            spent = time.perf_counter() - began
            time.sleep(max(0, STEP_TIME * (1.3 if rank == RANK else 1) - spent))
        output.loss.backward()  # gradients
        if fault == "clipping" and rank == RANK and step >= STEP:
            nn.utils.clip_grad_norm_(inner.classifier.parameters(), 0.01)
        optimizer.step()  # optimiser
        if is_due and fault == "logging":
            dist.all_reduce(output.loss.detach())  # logging
        if step == STEP and fault == "gather":
            predictions = output.logits.detach()[: BATCH - is_due]
            everyone = [torch.empty_like(predictions) for _ in range(dist.get_world_size())]
            dist.all_gather(everyone, predictions)  # gather
