"""Writes the cases that rankwise-onnx's test `cases` replays, and prints their counts.

`nodes FOLDER`: ONNX's node tests with plain numeric tensors that ONNX Runtime itself passes.
`minilm FOLDER MODELS`: what Python's onnxruntime gives for both of MiniLM's files.
"""

import ctypes
import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto as T
from onnx import numpy_helper

PLAIN = {
    T.BOOL: "bool",
    T.INT4: "i4",
    T.INT8: "i8",
    T.INT16: "i16",
    T.INT32: "i32",
    T.INT64: "i64",
    T.UINT4: "u4",
    T.UINT8: "u8",
    T.UINT16: "u16",
    T.UINT32: "u32",
    T.UINT64: "u64",
    T.FLOAT16: "f16",
    T.BFLOAT16: "bf16",
    T.FLOAT: "f32",
    T.DOUBLE: "f64",
}
# Those of ONNX's own runner.
NODE_TOLERANCES = {"rtol": 1e-3, "atol": 1e-7}


def session_of(model: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def raw(array: np.ndarray) -> bytes:
    return numpy_helper.from_array(array).raw_data


class Cases:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.cases: list[dict] = []
        self.data = bytearray()

    def array(self, array: np.ndarray) -> dict:
        start = len(self.data)
        self.data += raw(array)
        dtype = PLAIN[onnx.helper.np_dtype_to_tensor_dtype(array.dtype)]
        return {"dtype": dtype, "shape": array.shape, "start": start, "end": len(self.data)}

    def add(self, model: Path, runs: list[tuple[list, list]], tolerances: dict) -> None:
        listed = [[[self.array(it) for it in arrays] for arrays in run] for run in runs]
        self.cases.append({"model": str(model), "runs": listed, **tolerances})

    def save(self) -> None:
        (self.folder / "cases.json").write_text(json.dumps(self.cases))
        (self.folder / "cases.bin").write_bytes(self.data)


def tensors(folder: Path, role: str) -> list[np.ndarray]:
    count = len(list(folder.glob(f"{role}_*.pb")))
    files = (folder / f"{role}_{index}.pb" for index in range(count))
    return [numpy_helper.to_array(onnx.load_tensor(file)) for file in files]


def passes(session: ort.InferenceSession, inputs: list, expected: list) -> bool:
    """Goes through raw values, since the package cannot convert bfloat16 and 4-bit arrays."""
    feeds = {}
    for port, array in zip(session.get_inputs(), inputs, strict=True):
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        feeds[port.name] = ort.OrtValue.ortvalue_from_shape_and_type(list(array.shape), code)
        if array.size:
            ctypes.memmove(feeds[port.name].data_ptr(), raw(array), len(raw(array)))
    for value, wanted in zip(session.run_with_ort_values(None, feeds), expected, strict=True):
        proto = numpy_helper.from_array(wanted)
        if (value.element_type(), tuple(value.shape())) != (proto.data_type, wanted.shape):
            return False
        if wanted.size:
            proto.raw_data = ctypes.string_at(value.data_ptr(), len(proto.raw_data))
        found = numpy_helper.to_array(proto).astype(np.float64)
        if not np.allclose(found, wanted.astype(np.float64), equal_nan=True, **NODE_TOLERANCES):
            return False
    return True


def nodes(cases: Cases) -> dict:
    folders = sorted((Path(onnx.__file__).parent / "backend/test/data/node").iterdir())
    refusals = tuple(
        kind
        for kind in vars(ort.capi.onnxruntime_pybind11_state).values()
        if isinstance(kind, type) and issubclass(kind, Exception)
    )
    plain = 0
    for folder in folders:
        graph = onnx.load(folder / "model.onnx").graph
        if any(it.type.tensor_type.elem_type not in PLAIN for it in [*graph.input, *graph.output]):
            continue
        plain += 1
        sets = sorted(folder.glob("test_data_set_*"))
        runs = [(tensors(it, "input"), tensors(it, "output")) for it in sets]
        try:
            session = session_of(folder / "model.onnx")
            if all(passes(session, *run) for run in runs):
                cases.add(folder / "model.onnx", runs, NODE_TOLERANCES)
        except refusals:
            continue
    return {"all": len(folders), "plain": plain}


def minilm(cases: Cases, models: Path) -> dict:
    random = np.random.default_rng(0)
    for name in ("model.onnx", "model_quantized.onnx"):
        session, runs = session_of(models / name), []
        for shape in [(4, 24), (1, 7), (4, 24), (4, 24)]:
            ids = random.integers(1000, 30000, shape)
            mask = np.arange(shape[1]) < random.integers(3, shape[1] + 1, (shape[0], 1))
            inputs = [ids, mask.astype(np.int64), np.zeros_like(ids)]
            feeds = {it.name: array for it, array in zip(session.get_inputs(), inputs, strict=True)}
            runs.append((inputs, session.run(None, feeds)))
        cases.add(models / name, runs, {"rtol": 0, "atol": 1e-5})
    return {}


def main() -> None:
    cases = Cases(Path(sys.argv[2]))
    counts = nodes(cases) if sys.argv[1] == "nodes" else minilm(cases, Path(sys.argv[3]))
    cases.save()
    print(json.dumps({**counts, "cases": len(cases.cases), "onnxruntime": ort.__version__}))


if __name__ == "__main__":
    main()
