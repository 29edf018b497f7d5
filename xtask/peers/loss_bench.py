"""Trains the language model in several ways, and prints a JSON line of held-out losses a seed.

usage: rankwise run -n N -- python loss_bench.py WAY... [--seeds N] [--steps N]

`wrappers.py` has the ways. With `RANKWISE_TRANSPORT=tcp`, ranks of one host compress too.
"""

import argparse
import json

import language_model
import torch.distributed as dist
import wrappers


def final_loss(way: str, seed: int, steps: int, groups: wrappers.Groups) -> float:
    bare = language_model.Model(seed)
    model, optimizer = wrappers.wrap(bare, bare.blocks, way, groups)
    language_model.train(model, optimizer, seed, dist.get_rank(), steps)
    return language_model.held_out_loss(model)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("ways", nargs="+", choices=wrappers.WAYS, metavar="WAY")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=language_model.STEPS)
    args = parser.parse_args()

    groups = wrappers.join()
    for seed in range(args.seeds):
        losses = {way: final_loss(way, seed, args.steps, groups) for way in args.ways}
        if dist.get_rank() == 0:
            print(json.dumps({"seed": seed, "steps": args.steps} | losses), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
