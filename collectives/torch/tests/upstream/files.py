"""Which of PyTorch's tests are run."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

# How many of `distributed_test.py` run on PyTorch 2.14, by the number of ranks. Fewer means that
# some went unrun.
RUNNABLE = {2: 90, 4: 3, 8: 21}


@dataclass(frozen=True)
class File:
    path: Path
    is_for_gpus: bool = False
    # Patterns for `Class.name`.
    only: str = ""
    without: str = "$^"
    variables: dict[str, str] = field(default_factory=dict)

    def wants(self, name: str) -> bool:
        return bool(re.search(self.only, name)) and not re.search(self.without, name)

    def under(self, folder: Path) -> "File":
        # DTensor's tests were in `_tensor` until 2.6.
        paths = [folder / self.path, folder / f"_{self.path}"]
        return replace(self, path=next((it for it in paths if it.exists()), paths[0]))


def installed(ranks: int) -> File:
    variables = {"BACKEND": "gloo", "WORLD_SIZE": str(ranks)}
    return File(Path(__file__).with_name("installed.py"), variables=variables)


def cpu(name: str, **patterns: str) -> File:
    return File(Path(f"{name}.py"), **patterns)


def gpu(name: str, **patterns: str) -> File:
    return File(Path(f"{name}.py"), is_for_gpus=True, **patterns)


FSDP2 = "_composable/fsdp/test_fully_shard"
# Under test/distributed, as of PyTorch 2.6.
AREAS = {
    "c10d": [
        gpu("test_c10d_gloo", without="cuda|gpu"),
        cpu("test_c10d_object_collectives"),
        cpu("test_collective_utils"),
        cpu("test_pg_wrapper", only="Gloo", without="cuda"),
        cpu("test_device_mesh"),
        cpu("algorithms/test_join"),
        cpu("optim/test_zero_redundancy_optimizer"),
        cpu("_composable/test_replicate"),
    ],
    "functional": [
        gpu("test_c10d_functional_native", only="TestWithNCCL"),
        gpu("test_functional_api"),
        gpu("test_inductor_collectives", only="MultiProc"),
    ],
    "dynamo": [
        gpu("test_dynamo_distributed", without="Fake|hf_bert|fsdp|flex_att|compiler_collectives"),
        gpu("_composable/test_replicate_with_compiler", without="gpu"),
    ],
    "dtensor": [
        cpu("tensor/test_api"),
        cpu("tensor/test_dtensor"),
        cpu("tensor/test_redistribute"),
        cpu("tensor/test_embedding_ops"),
        cpu("tensor/test_math_ops"),
        cpu("tensor/test_matrix_ops"),
        cpu("tensor/test_tensor_ops"),
        cpu("tensor/parallel/test_parallelize_api"),
        cpu("tensor/parallel/test_tp_style"),
        cpu("tensor/parallel/test_tp_examples"),
    ],
    "fsdp2": [
        gpu(f"{FSDP2}_autograd"),
        gpu(f"{FSDP2}_clip_grad_norm_"),
        gpu(f"{FSDP2}_comm"),
        gpu(f"{FSDP2}_frozen"),
        gpu(f"{FSDP2}_mixed_precision"),
        gpu(f"{FSDP2}_state_dict"),
        gpu(f"{FSDP2}_training"),
    ],
    "checkpoint": [
        gpu("checkpoint/test_checkpoint"),
        gpu("checkpoint/test_dtensor_checkpoint"),
        gpu("checkpoint/test_dtensor_resharding"),
        cpu("checkpoint/test_file_system_checkpoint_cpu"),
        gpu("checkpoint/test_state_dict"),
        gpu("checkpoint/test_state_dict_utils"),
        gpu("checkpoint/test_tp_checkpoint"),
        gpu("checkpoint/e2e/test_e2e_save_and_load", without="compile_True"),
    ],
}
