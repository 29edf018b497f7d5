"""Finds the program's modules, since a parameter doesn't know its module, nor a module its parent.

A global forward hook would disturb `torch.compile`.
"""

import gc
import itertools

from torch.nn import Module


def all_modules() -> list[Module]:
    """It goes through all of the process's objects."""
    kinds, unseen = set(), [Module]
    while unseen:
        kinds.add(kind := unseen.pop())
        unseen += type.__subclasses__(kind)
    # One call into C does it all. Another thread can't finish a tuple while we refer to that.
    objects, again = itertools.tee(itertools.chain.from_iterable(map(gc.get_objects, [None])))
    found = list(itertools.compress(objects, map(kinds.__contains__, map(type, again))))
    return [it for it in found if "_modules" in vars(it)]
