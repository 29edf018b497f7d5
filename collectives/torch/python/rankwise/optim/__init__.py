"""`torch.optim`'s SGD, Adam and AdamW for data-parallel training with no DDP wrapper.

`AdamW` documents the rules for all three.

On one host, autograd computes each gradient of 64 KiB or more straight into shared memory, and
`.grad` becomes a tensor subclass that stands for the mean. In `step`, a rank passes once over its
share of the elements: it reads all ranks' gradients, updates the state, and writes the new weights
for all. The first step moves the parameters into shared memory for that purpose.

If the program uses such a `.grad`, its rank works out the mean alone. The ranks then all-reduce at
the end of the next passes, for twice as many passes each time, up to 64. Across hosts, gradients
are all-reduced during the backward pass, and each host keeps a whole state.
"""

from ._optimizers import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW"]

# Pickles and tracebacks should have the name that a program writes.
for _class in SGD, Adam, AdamW:
    _class.__module__ = __name__
