"""What the tests of `rankwise infer` share. $COMMAND is the command."""

import os
import subprocess
import tempfile
import unittest
from pathlib import Path

import numpy as np
import onnx

COMMAND = os.environ["COMMAND"]
X = np.random.default_rng(0).standard_normal((101, 4)).astype(np.float32)
NEGATE = "(float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }"


def model_of(graph: str, opset: int = 21) -> onnx.ModelProto:
    imports = f'"" : {opset}, "ai.onnx.ml" : 3, "com.microsoft" : 1, "local" : 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> test {graph}")


def prepare(graph: str | onnx.ModelProto, **arrays: np.ndarray) -> list[str]:
    """Writes the model and its inputs, and returns the arguments that name them."""
    onnx.save(model_of(graph) if isinstance(graph, str) else graph, "model.onnx")
    for name, array in arrays.items():
        np.save(name, array)
    return [f"--input={name}={name}.npy" for name in arrays]


def command(*arguments: str) -> list[str]:
    return [COMMAND, "infer", "model.onnx", "--out", "out", *arguments]


def outputs() -> dict[str, np.ndarray]:
    return {file.name.removesuffix(".npy"): np.load(file) for file in Path("out").iterdir()}


class Case(unittest.TestCase):
    def setUp(self) -> None:
        self.addCleanup(os.chdir, Path.cwd())
        os.chdir(self.enterContext(tempfile.TemporaryDirectory(suffix=" it's é")))

    def finish(self, arguments: tuple[str, ...], status: int, **options: object) -> str:
        done = subprocess.run(command(*arguments), capture_output=True, check=False, **options)
        self.assertEqual(done.returncode, status, done.stderr.decode())
        return done.stderr.decode()

    def infer(self, *arguments: str, **options: object) -> dict[str, np.ndarray]:
        self.finish(arguments, 0, **options)
        return outputs()

    def fails(self, words: str, *arguments: str, status: int = 1, **options: object) -> None:
        complaint = self.finish(arguments, status, **options)
        self.assertEqual(complaint.count(words), 1, complaint)
