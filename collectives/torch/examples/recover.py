"""Data-parallel logistic regression in NumPy, which goes on when a rank is killed.

usage: rankwise run -n 4 --keep-going -- python recover.py [--crash RANK]
"""

import argparse
import json
import os
import signal

import numpy as np
import rankwise

STEPS = 200
BATCH = 256


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--crash", type=int, help="the rank that kills itself halfway")
    crash = parser.parse_args().crash

    random = np.random.default_rng(0)
    inputs = random.normal(size=(4096, 32))
    labels = (inputs @ random.normal(size=32) > 0).astype(float)
    weights, step = np.zeros(32), 0

    group, is_in_step = rankwise.ProcessGroup.from_env(), True
    while True:
        try:
            if not is_in_step:
                # Survivors may be a step apart. All take the state of the one that is furthest.
                step, weights = max(group.all_gather_object((step, weights)), key=lambda it: it[0])
                is_in_step = True
            if step == STEPS:
                # Nobody leaves while another rank may still need it for the last step.
                group.barrier()
                break
            if step == STEPS // 2 and group.world_ranks[group.rank] == crash:
                os.kill(os.getpid(), signal.SIGKILL)

            # The ranks share one batch, so the result doesn't depend on how many they are.
            rows = np.random.default_rng(step).choice(len(inputs), BATCH)[group.shard(BATCH)]
            errors = 1 / (1 + np.exp(-inputs[rows] @ weights)) - labels[rows]
            gradient = errors @ inputs[rows]
            group.all_reduce(gradient)
            weights -= gradient / BATCH
            step += 1
        except rankwise.GroupFailedError as error:
            print(f"step {step}: {error}", flush=True)
            group, is_in_step = group.shrink(patience=60), False

    if group.rank == 0:
        accuracy = np.mean((inputs @ weights > 0) == labels)
        norm = round(float(np.linalg.norm(weights)), 6)
        print(json.dumps({"ranks": group.world_ranks, "accuracy": accuracy, "norm": norm}))
    group.close()


if __name__ == "__main__":
    main()
