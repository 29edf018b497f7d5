"""Times Python's onnxruntime on one thread, in the batches that `rankwise infer` makes.

`inputs FOLDER ROWS TOKENS` writes MiniLM's inputs, and `time FOLDER MODEL BATCH_ROWS` runs them.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime  # type: ignore[import-not-found]

NAMES = ["input_ids", "attention_mask", "token_type_ids"]


def write_inputs(folder: Path, rows: int, tokens: int) -> None:
    ids = np.random.default_rng(0).integers(1000, 30000, (rows, tokens))
    for name, array in zip(NAMES, [ids, np.ones_like(ids), np.zeros_like(ids)], strict=True):
        np.save(folder / f"{name}.npy", array)


def time_batches(folder: Path, model: str, batch_rows: int) -> None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    inputs = {name: np.load(folder / f"{name}.npy") for name in NAMES}

    def run(start: int, rows: int) -> None:
        session.run(None, {name: array[start : start + rows] for name, array in inputs.items()})

    # The same warm-up as the command's trial.
    for rows in (3, 1, 1, 1, 1):
        run(0, rows)
    began = time.perf_counter()
    for start in range(0, len(inputs[NAMES[0]]), batch_rows):
        run(start, batch_rows)
    seconds = time.perf_counter() - began
    print(json.dumps({"seconds": seconds, "version": onnxruntime.__version__}))


if __name__ == "__main__":
    if sys.argv[1] == "inputs":
        write_inputs(Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
    else:
        time_batches(Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
