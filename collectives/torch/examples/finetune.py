"""Fine-tunes a language model on a text file. Kill any rank, and the result stays the same.

usage: rankwise run -n 3 --replace 10 -- python finetune.py TEXT [--out FOLDER]
It needs `transformers`.
"""

import argparse
import json
import os
from pathlib import Path

import rankwise
import torch
import torch.distributed as dist
import transformers  # type: ignore[import-not-found]

TOKENS = 48


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--out", type=Path, help="where to save the model")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text(), verbose=False).input_ids)
    dataset = torch.utils.data.TensorDataset(tokens.unfold(0, TOKENS, TOKENS))
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, args.steps)
    # After a step, a buffer holds the mean over its batches.
    log, mean_loss = torch.nn.Module(), torch.zeros(())
    log.register_buffer("loss", mean_loss)

    # With a micro-batch size, even dropout is the same whoever computes a batch.
    state = [model, optimizer, scheduler, log]
    job = rankwise.Elastic(dataset, batch_size=6, micro_batch_size=2, state=state)
    while job.step < args.steps:
        optimizer.zero_grad()
        for (batch,) in job.batches():
            loss = model(batch, labels=batch).loss
            loss.backward()
            mean_loss.copy_(loss.detach())
        if dist.get_rank() == 0:
            line = {"step": job.step, "loss": mean_loss.item(), "ranks": dist.get_world_size()}
            print(json.dumps(line | {"pid": os.getpid()}), flush=True)
        optimizer.step()
        scheduler.step()

    if args.out and dist.get_rank() == 0:
        model.save_pretrained(args.out)


if __name__ == "__main__":
    main()
