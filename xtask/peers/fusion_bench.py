"""Times PyTorch, eager and compiled, as `rankwise bench fusion` times our kernels.

usage: python fusion_bench.py [--device cuda] [--beside FILE] ELEMENTS...

FILE holds the output of `rankwise bench fusion --json`. With it, each row also gives rankwise's
speed as a multiple of that peer's, and the script fails if torch.compile is ever the faster.

A first call is cold only if TORCHINDUCTOR_CACHE_DIR is an empty folder.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

WIDTH = 1024
BATCHES = 7
BATCH_SECONDS = 0.03


def mul_add(a: Tensor, b: Tensor, c: Tensor, out: Tensor) -> None:
    out.copy_(a * b + c)


def bias_gelu(x: Tensor, bias: Tensor, out: Tensor) -> None:
    out.copy_(torch.nn.functional.gelu(x + bias))


def softmax(x: Tensor, out: Tensor) -> None:
    out.copy_(torch.softmax(x * 0.125, dim=-1))


def adam(p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> None:
    m.mul_(0.9).add_(g, alpha=0.1)
    v.mul_(0.999).addcmul_(g, g, value=0.001)
    p.addcdiv_(m, v.sqrt().add_(1e-8), value=-1e-3)


def measure(function: Callable[..., None], tensors: list[Tensor]) -> dict[str, float]:
    def wait() -> None:
        if tensors[0].is_cuda:
            torch.cuda.synchronize(tensors[0].device)

    def batch(calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            function(*tensors)
        wait()
        return (time.perf_counter() - start) / calls

    first = batch(1)
    calls = 2 + int(BATCH_SECONDS / batch(2))
    median = statistics.median(batch(calls) for _ in range(BATCHES))
    return {"first_call_us": first * 1e6, "median_us": median * 1e6}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--beside", type=Path)
    parser.add_argument("elements", type=int, nargs="+")
    args = parser.parse_args()
    rows = map(json.loads, args.beside.read_text().splitlines() if args.beside else [])
    ours = {(row["case"], row["elements"]): row["median_us"] for row in rows}
    slower = []
    torch.set_num_threads(1)
    for elements in args.elements:
        a, b, c, d = (torch.rand(elements // WIDTH, WIDTH, device=args.device) for _ in range(4))
        cases: list[tuple[Callable[..., None], list[Tensor]]] = [
            (mul_add, [a, b, c, d]),
            (bias_gelu, [a, b[-1], d]),
            (softmax, [a, d]),
            (adam, [a, b, c, d]),
        ]
        for case, tensors in cases:
            compiled = torch.compile(case, dynamic=False)
            for peer, function in ("torch-eager", case), ("torch-compile", compiled):
                row = {"peer": peer, "case": case.__name__, "elements": elements}
                figures = measure(function, tensors)
                if args.beside:
                    speed = figures["median_us"] / ours[case.__name__, elements]
                    figures["rankwise_speed"] = speed
                    if function is compiled and round(speed, 2) < 1:
                        slower.append(f"{case.__name__} of {elements} ({speed:.2f})")
                print(json.dumps(row | figures), flush=True)
    if slower:
        sys.exit(f"fusion_bench.py: slower than torch.compile: {', '.join(slower)}")


if __name__ == "__main__":
    main()
