"""A rank of a NumPy job, for the installed wheel."""

import importlib.util
import json

import numpy as np
import rankwise

world = rankwise.ProcessGroup.from_env()
numbers = np.arange(3, dtype=np.float32) + world.rank
world.all_reduce(numbers)
world.close()
has_torch = importlib.util.find_spec("torch") is not None
print(json.dumps({"sum": numbers.tolist(), "has_torch": has_torch}))
