"""`torch.optim`'s SGD, Adam and AdamW for data-parallel training with no DDP wrapper."""

from ._optimizers import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW"]

# Pickles and tracebacks should have the name that a program writes.
for _class in SGD, Adam, AdamW:
    _class.__module__ = __name__
