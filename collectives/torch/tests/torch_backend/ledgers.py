"""For the tests of compression: a model whose gradients are known, and their account."""

import torch
import torch.distributed as dist
from torch import nn


class Layer(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))

    def forward(self, gradient):
        return (self.weight * gradient.to(self.weight)).sum()


class Model(nn.Module):
    """Its shapes divide evenly among no ranks. One weight is large, and one isn't in C order."""

    def __init__(self):
        super().__init__()
        self.large, self.small, self.image = Layer(131, 129), Layer(7), Layer(5, 3, 4, 4)
        self.rare, self.frozen = nn.Parameter(torch.zeros(301)), Layer(3).requires_grad_(False)
        self.takes_rare = True

    def forward(self, gradients):
        layers = self.large, self.small, self.image
        loss = sum(layer(it) for layer, it in zip(layers, gradients.values(), strict=False))
        return loss + (self.rare * gradients["rare"]).sum() if self.takes_rare else loss


SHAPES = {"large.weight": (131, 129), "small.weight": (7,), "image.weight": (5, 3, 4, 4)}
SHAPES |= {"rare": (301,)}


def gradients(step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


class Ledger:
    """It adds up what the gradients have lacked, which the residuals must hold."""

    def __init__(self):
        self.debt = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
        self.steps, self.divisor = 0, None

    def loss(self, model):
        self.steps += 1
        every = [gradients(self.steps, it) for it in range(dist.get_world_size())]
        for name, debt in self.debt.items():
            if name != "rare" or getattr(model, "module", model).takes_rare:
                debt += sum(it[name] for it in every) / (self.divisor or len(every))
        return model(every[dist.get_rank()])

    def credit(self, model):
        for name, it in getattr(model, "module", model).named_parameters():
            if it.grad is not None:
                self.debt[name] -= whole(it.grad)
        model.zero_grad()

    def train(self, model, steps=3):
        for _ in range(steps):
            self.loss(model).backward()
            self.credit(model)
        return self

    def check(self, compressor, tolerance=1e-5):
        """Returns the state."""
        state = compressor.state_dict()
        owed = {name: whole(it) for name, it in state["residuals"].items()}
        torch.testing.assert_close(owed, self.debt, rtol=0, atol=tolerance)
        assert 1e-3 < owed["large.weight"].abs().max() < 1
        return state
