"""Answers a prompt with a Llama-style model whose every layer is split among the ranks.

usage: rankwise run -n 2 -- python decode.py "Why is the sky blue?" [--check]
It loads the model with `transformers`. A token costs two all-reduces a layer and an all-gather.
"""

import argparse
import json
import time
from collections.abc import Iterator
from typing import Any

import rankwise  # noqa: F401 (before PyTorch 2.14 this registers the backend)
import torch
import torch.distributed as dist
import transformers  # type: ignore[import-not-found]
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu


def share(count: int) -> range:
    """This rank's share of `count` things, which the ranks need not divide."""
    rank, size = dist.get_rank(), dist.get_world_size()
    return range(count * rank // size, count * (rank + 1) // size)


def part(weight: Tensor, axis: int, items: range, width: int = 1) -> Tensor:
    """Copies out `items`, each of `width` rows or columns."""
    return weight.narrow(axis, items.start * width, len(items) * width).clone()


class Layer:
    """Some of a layer's heads and some of its hidden units. The ranks' outputs add up."""

    def __init__(self, whole: Any, config: Any, length: int) -> None:  # noqa: ANN401
        attention, mlp, width = whole.self_attn, whole.mlp, whole.self_attn.head_dim
        heads, units = share(config.num_attention_heads), share(config.intermediate_size)
        # Several heads read one key and value. Where they lie on two ranks, both compute those.
        group = config.num_attention_heads // config.num_key_value_heads
        pairs = range(heads[0] // group, heads[-1] // group + 1)
        self.pair_of_head = torch.tensor([head // group - pairs.start for head in heads])
        self.counts, self.width = [len(heads), len(pairs), len(pairs)], width
        inputs = (attention.q_proj, heads), (attention.k_proj, pairs), (attention.v_proj, pairs)
        self.qkv = torch.cat([part(it.weight, 0, items, width) for it, items in inputs])
        self.out = part(attention.o_proj.weight, 1, heads, width)
        self.gate_up = torch.cat([part(it.weight, 0, units) for it in (mlp.gate_proj, mlp.up_proj)])
        self.down = part(mlp.down_proj.weight, 1, units)
        self.norms = whole.input_layernorm.weight, whole.post_attention_layernorm.weight
        self.epsilon = config.rms_norm_eps
        self.keys, self.values = torch.empty(2, 1, len(heads), length, width)

    def attend(self, x: Tensor, start: int, cos: Tensor, sin: Tensor) -> Tensor:
        """`x` is the whole prompt, or the one token at `start`."""
        end = start + len(x)
        x = linear(rms_norm(x, x.shape[1:], self.norms[0], self.epsilon), self.qkv)
        query, key, value = x.view(len(x), -1, self.width).transpose(0, 1).split(self.counts)
        query, key = (it * cos + it.roll(self.width // 2, -1) * sin for it in (query, key))
        self.keys[0, :, start:end] = key[self.pair_of_head]
        self.values[0, :, start:end] = value[self.pair_of_head]
        seen = self.keys[:, :, :end], self.values[:, :, :end]
        x = scaled_dot_product_attention(query[None], *seen, is_causal=start == 0)
        return linear(x[0].transpose(0, 1).flatten(1), self.out)

    def feed_forward(self, x: Tensor) -> Tensor:
        x = linear(rms_norm(x, x.shape[1:], self.norms[1], self.epsilon), self.gate_up)
        gate, up = x.chunk(2, -1)
        return linear(silu(gate) * up, self.down)


def summed(x: Tensor) -> Tensor:
    dist.all_reduce(x)
    return x


def generate(model: Any, prompt: Tensor, count: int) -> Iterator[int]:  # noqa: ANN401
    """The `count` likeliest next tokens, one by one."""
    length, words = len(prompt) + count, share(model.config.vocab_size)
    layers = [Layer(it, model.config, length) for it in model.model.layers]
    head = part(model.lm_head.weight, 0, words)
    cos, sin = (it[0] for it in model.model.rotary_emb(head, torch.arange(length)[None]))
    sin[:, : sin.shape[1] // 2] *= -1
    offers = torch.empty(dist.get_world_size(), 2, dtype=torch.float64)
    tokens, start = prompt, 0
    for _ in range(count):
        x, end = model.model.embed_tokens(tokens), start + len(tokens)
        for layer in layers:
            x = x + summed(layer.attend(x, start, cos[start:end], sin[start:end]))
            x = x + summed(layer.feed_forward(x))
        # Each rank offers the best of its share of the vocabulary.
        score, word = linear(model.model.norm(x[-1]), head).max(0)
        dist.all_gather(list(offers), offers.new_tensor([score.item(), words[word]]))
        token = int(offers[offers[:, 0].argmax(), 1])
        tokens, start = torch.tensor([token]), end
        yield token


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=64, help="at most")
    parser.add_argument("--backend", default="rankwise")
    parser.add_argument("--check", action="store_true", help="compare with the whole model")
    args = parser.parse_args()

    dist.init_process_group(args.backend)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    config = model.config
    if config.model_type != "llama" or config.attention_bias or config.mlp_bias:
        parser.error(f"{args.model} is not a Llama with no biases")
    if config.num_attention_heads < dist.get_world_size():
        parser.error(f"there are more ranks than the model's {config.num_attention_heads} heads")
    chat = [{"role": "user", "content": args.prompt}]
    prompt = torch.tensor(tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids)

    answer, times = [], []
    for token in generate(model, prompt, args.tokens):
        answer.append(token)
        times.append(time.perf_counter())
        if token == tokenizer.eos_token_id:
            break
    is_first = dist.get_rank() == 0
    dist.destroy_process_group()
    if not is_first:
        return
    if args.check:
        logits = model(torch.cat([prompt, torch.tensor(answer)])[None]).logits
        if logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() != answer:
            raise SystemExit("the whole model would have chosen other tokens")
        print(f"the whole model chooses the same {len(answer)} tokens")
    # The first token also pays for the prompt.
    rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None
    text = tokenizer.decode(answer)
    print(json.dumps({"text": text, "tokens": len(answer), "tokens_a_second": rate}))


if __name__ == "__main__":
    main()
