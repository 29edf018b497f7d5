"""`rankwise infer` on files that NumPy, ONNX and safetensors wrote. $COMMAND is the command."""

import os
import platform
import pty
import resource
import shutil
import signal
import subprocess
import sys
import time
import unittest
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import safetensors.numpy
from numpy.lib import format as npy
from numpy.testing import assert_allclose, assert_array_equal
from onnx_support import COMMAND, NEGATE, Case, X, command, model_of, outputs, prepare

LOOK_UP = "(int64[n] x) => (float[n] y) <float[2] t = {5, 6}> { y = Gather(t, x) }"


class Infer(Case):
    def test_a_watch_names_the_rank_and_the_batch(self) -> None:
        x = X.copy()
        x[100, 2] = np.nan
        arguments = (*prepare(NEGATE, x=x), "-n", "2")
        said = self.finish(arguments, 1, env=os.environ | {"RANKWISE_WATCH": "nan"})
        self.assertRegex(said, r"rank \d, step \d+: x \(input, .*\) was fed a NaN")
        (saved,) = Path("rankwise-watch").glob("*/0-x.npy")
        assert_array_equal(np.load(saved)[-1], x[-1])

    def test_batches_come_back_in_order_from_any_number_of_ranks(self) -> None:
        graph = """(float[n, 4] x, float[4] w, float s) => (float[n, 4] y, bool[n, 4] above) {
            p = Mul(x, w)  y = Add(p, s)  above = Greater(x, s) }"""
        inputs = prepare(graph, x=X, w=X[0], s=np.float32(0.5))
        for options in ["", "-n 1", "-n 2", "-n 3 --batch-size 7", "-n 5", "-n 2 --batch-size 999"]:
            found = self.infer(*inputs, *options.split())
            assert_array_equal(found["y"], X * X[0] + np.float32(0.5), strict=True)
            assert_array_equal(found["above"], X > 0.5, strict=True)
        for rows in (0, 1):
            np.save("x", X[:rows])
            self.assertEqual(self.infer(*inputs, "-n2")["y"].shape, (rows, 4))

    def test_another_launcher_can_start_the_ranks(self) -> None:
        launcher = [COMMAND, "run", "-n2", "--", *command(*prepare(NEGATE, x=X))]
        environment = {**os.environ, "RANKWISE_TRANSPORT": "tcp"}
        subprocess.run(launcher, check=True, capture_output=True, env=environment)
        assert_array_equal(outputs()["y"], -X)

    def test_every_dtype_order_byte_order_and_version_is_read(self) -> None:
        types = {"bool": "?", "float16": "f2", "float": "f4", "double": "f8"}
        types |= {f"{u}int{8 * b}": f"{u or 'i'}{b}" for u in ("", "u") for b in (1, 2, 4, 8)}
        ports = [", ".join(f"{it}[n, 3, 2] {side}_{it}" for it in types) for side in "xy"]
        body = " ".join(f"y_{it} = Identity(x_{it})" for it in types)
        prepare(f"({ports[0]}) => ({ports[1]}) {{ {body} }}")
        values = np.random.default_rng(1).integers(0, 100, (9, 3, 2)) * (X[:9, :3, None] > 0)
        for version, order, end in [(1, "F", "<"), (2, "C", ">"), (3, "F", ">"), (1, "C", "<")]:
            for name, code in types.items():
                with open(f"{name}.npy", "wb") as file:
                    npy.write_array(file, values.astype(end + code, order=order), (version, 0))
            inputs = [f"x_{it}={it}.npy" for it in types]
            found = self.infer("--input", *inputs, "-n2", "--batch-size=2")
            for name, code in types.items():
                assert_array_equal(found[f"y_{name}"], values.astype(code), strict=True)

    def test_safetensors_and_the_types_that_numpy_lacks(self) -> None:
        graph = """(bfloat16[n, 3] h, int4[n, 3] q)
            => (bfloat16[n, 3] g, float[n, 3] y, uint4[n, 3] u)
            <float s = {0.5}, float one = {1}> {
            g = Identity(h)  y = DequantizeLinear(q, s)
            u = QuantizeLinear <output_dtype = 21> (y, one) }"""
        prepare(graph)
        q = np.arange(-8, 7, dtype=np.int8).reshape(5, 3)
        h = X[:5, :3].astype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16))
        safetensors.numpy.save_file({"h": h, "q": q, "other": X}, "a=b.safetensors")
        safetensors.numpy.save_file({"only": q}, "one")
        for inputs in [["a=b.safetensors"], ["h=a=b.safetensors", "q=one"]]:
            found = self.infer("--input", *inputs, "-n2", "--batch-size=1")
            assert_array_equal(found["g"], h.astype(np.float32), strict=True)
            assert_array_equal(found["y"], q / 2)
            assert_array_equal(found["u"], np.round(q / 2).clip(0).astype(np.uint8), strict=True)
        np.save("q", q + 2)
        self.fails(
            "element [4, 2] is 8, which does not fit", "--input", "h=a=b.safetensors", "q=q.npy"
        )

    def test_a_wrong_name_or_shape_is_told_what_the_model_takes(self) -> None:
        prepare(NEGATE, x=X, flat=X[0], narrow=X[:, :3])
        for inputs in ["z=x.npy", "x=flat.npy", "x=narrow.npy", "x.npy x=x.npy"]:
            self.fails("x: f32[n, 4]", "-n2", "--input", *inputs.split(), status=2)
        self.fails("--input x=FILE is missing", status=2)
        self.assertFalse(Path("out").exists())

    def test_one_axis_name_may_stand_for_two_lengths(self) -> None:
        graph = "(float[n, t] a, float[n, t] b) => (float[n, t] y) { y = Concat <axis = 1> (a, b) }"
        found = self.infer(*prepare(graph, a=X, b=X[:, :3]), "-n2")
        assert_array_equal(found["y"], np.hstack([X, X[:, :3]]))
        graph = "(float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }"
        found = self.infer(*prepare(graph, a=X[:, 0], b=X[0, :1]), "-n2")
        assert_array_equal(found["y"], X[:, 0] + X[0, 0])

    def test_files_of_different_lengths_are_named(self) -> None:
        graph = "(float[n, 4] a, float[n, 4] b) => (float[n, 4] y) { y = Mul(a, b) }"
        self.fails('"a" has 101 rows, but "b" has 90', *prepare(graph, a=X, b=X[:90]), "-n2")

    def test_npz_files_are_read_compressed_or_not(self) -> None:
        prepare("(float[n, 4] a, float[n, 4] b) => (float[n, 4] y) { y = Sub(a, b) }")
        a = np.tile(X, (300, 1))
        b = np.asfortranarray(a[::-1])
        for save in (np.savez, np.savez_compressed):
            save("both", other=X, b=b, a=a)
            save("one", b)
            for inputs in [["both.npz"], ["a=both.npz", "b=one.npz"]]:
                found = self.infer("--input", *inputs, "-n2", "--batch-size=999")
                assert_array_equal(found["y"], a - b, strict=True)
            damaged = bytearray(Path("one.npz").read_bytes())
            damaged[len(damaged) // 2] ^= 1
            Path("one.npz").write_bytes(damaged)
            self.fails("is damaged", "--input", "a=both.npz", "b=one.npz")
        np.savez("neither", c=X, d=X)
        self.fails('it has no array "a", but ["c", "d"]', "--input=a=neither.npz")

    def test_an_array_for_an_input_with_a_default_is_not_passed_over(self) -> None:
        prepare("(float[n, 4] x, float s) => (float[n, 4] y) <float s = {2}> { y = Mul(x, s) }")
        np.savez("all", x=X, s=np.float32(3))
        self.fails('has an array "s"', "--input=all.npz", status=2)
        assert_array_equal(self.infer("--input=x=all.npz")["y"], 2 * X)

    def test_a_header_may_spell_its_type_as_numpy_allows(self) -> None:
        prepare("(double[n] x) => (double[n] y) { y = Identity(x) }")
        for descr in ["float32", "f", ">f", "int", "uint8", "?", "half", "<q", "double"]:
            values = np.array([0, 1, 100, 7]).astype(descr)
            with open("x.npy", "wb") as file:
                header = {"descr": descr, "fortran_order": False, "shape": (4,)}
                npy.write_array_header_1_0(file, header)
                file.write(values.tobytes())
            assert_array_equal(self.infer("--input=x.npy")["y"], np.load("x.npy"))

    def test_an_array_is_converted_if_that_changes_no_value(self) -> None:
        for kind, given, bad in [
            ("int64", np.array([-(2**31), 5], np.int32), None),
            ("int64", np.array([-3.0, 2.0**62]), 2.0**63),
            ("int64", np.array([0, 2**63 - 1], np.uint64), 2**63),
            ("int32", np.array([7.0, -0.0], np.float32), np.nan),
            ("uint8", np.array([0, 255]), -1),
            ("bool", np.array([0, 1]), 2),
            ("float", np.array([True, False]), None),
            ("float", np.array([2**24, -(2**40)]), 2**24 + 1),
            ("float", np.array([np.nan, -np.inf]), 0.1),
            ("float16", np.array([65504, 2**-24], np.float32), 65536.0),
            ("double", np.array([2**53, -(2**63)]), 2**63 - 1),
        ]:
            x = np.tile(given, (50, 1))
            inputs = prepare(f"({kind}[n, 2] x) => ({kind}[n, 2] y) {{ y = Identity(x) }}", x=x)
            assert_array_equal(self.infer(*inputs)["y"], x)
            if bad is not None:
                x[40, 1] = bad
                np.save("x", x)
                self.fails("x.npy: its element [40, 1] is ", *inputs)

    def test_an_output_never_replaces_a_file_that_is_read(self) -> None:
        model = model_of("(float[n, 4] x) => (float[n, 300] y) { y = MatMul(x, w) }")
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.tile(X[:4], 75), "w"))
        onnx.save(model, "model.onnx", save_as_external_data=True, location="weights")
        np.save("x", X)
        os.mkdir("out")
        for file, role in [("x.npy", "input"), ("model.onnx", "model ("), ("weights", "model's")]:
            Path("out/y.npy").symlink_to(f"../{file}")
            self.fails(f"which is the {role}", "--input=x.npy", status=2)
            os.remove("out/y.npy")
        os.link("x.npy", "out/y.npy")
        self.fails("which is the input", "--input=x.npy", "-n2", status=2)
        os.remove("x.npy")
        Path("x.npy").symlink_to("out/y.npy")
        for file in ("x.npy", "out/y.npy"):
            self.fails("which is the input", f"--input={file}", status=2)
        detour = [COMMAND, "infer", "model.onnx", "--input=x.npy", "--out=new/../out"]
        self.assertEqual(subprocess.run(detour, capture_output=True, check=False).returncode, 2)
        assert_array_equal(np.load("x.npy"), X)

    def test_ranks_with_other_files_or_options_are_named(self) -> None:
        def save(folder: str, operator: str = "Mul", weight: float = 2, x: np.ndarray = X) -> None:
            shutil.rmtree(folder, ignore_errors=True)
            os.mkdir(folder)
            model = model_of(f"(float[n, 4] x) => (float[n, 4] y) {{ y = {operator}(x, w) }}")
            weights = np.full(4, weight, np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
            external = {"save_as_external_data": True, "location": "w", "size_threshold": 0}
            onnx.save(model, f"{folder}/model.onnx", **external)
            np.save(f"{folder}/x", x)

        def run(option: str = "") -> subprocess.CompletedProcess[str]:
            script = f'cd "$RANK"; [ "$RANK" = 0 ] || set -- "$@" {option}; exec "$@"'
            ranks = ["sh", "-c", script, "sh", *command("--input=x.npy")]
            launcher = [COMMAND, "run", "-n2", "--", *ranks]
            return subprocess.run(launcher, capture_output=True, text=True, check=False)

        save("0")
        for change, option, what in [
            ({"operator": "Add"}, "", 'the model differs between "model.onnx" on rank 0'),
            ({"weight": 3}, "", "the model's weight file 1 differs"),
            ({"x": X[::-1]}, "", 'the input "x" differs between "x.npy" on rank 0'),
            ({}, "--batch-size=7", "--batch-size differs between 32 on rank 0"),
            ({}, "--split=always", "--split differs between auto on rank 0"),
        ]:
            save("1", **change)
            done = run(option)
            self.assertEqual(done.returncode, 1, done.stderr)
            self.assertRegex(done.stderr, f"{what}.* on rank 1")
            self.assertFalse(Path("0/out").exists())
        # Only rank 0 uses the folder.
        script = 'cd "$RANK"; exec "$0" infer model.onnx --input=x.npy --out="out$RANK"'
        subprocess.run([COMMAND, "run", "-n2", "--", "sh", "-c", script, COMMAND], check=True)
        assert_array_equal(np.load("0/out0/y.npy"), 2 * X)
        self.assertEqual(run().returncode, 0)
        assert_array_equal(np.load("0/out/y.npy"), 2 * X)

    def test_an_input_that_is_rewritten_during_the_run_is_an_error(self) -> None:
        inputs = prepare(LOOK_UP, x=np.zeros(50_000_000, np.int8))
        arguments = command(*inputs, "--batch-size=1")
        with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as job:
            while not Path("out").exists():
                self.assertIsNone(job.poll())
                time.sleep(0.01)
            with open("x.npy", "r+b") as file:
                file.seek(-1, os.SEEK_END)
                file.write(b"\1")
            self.assertIn("x.npy: it was changed while", job.communicate()[1])
        self.assertEqual((job.returncode, os.listdir("out")), (1, []))

    def test_an_output_is_left_out_if_it_holds_no_numbers_or_is_not_asked_for(self) -> None:
        graph = """(float[n, 4] x) => (string[n, 4] text, float[4, n] turned, float[n, 4] y) {
            text = Cast <to = 8> (x)  turned = Transpose(x)  y = Neg(x) }"""
        inputs = prepare(graph, x=X)
        self.fails('there is no output "z"', *inputs, "--only=z", status=2)
        found = self.infer(*inputs, "--only=y", "-n2")
        self.assertEqual(list(found), ["y"])
        assert_array_equal(found["y"], -X)
        self.assertIn('"text" is a tensor of strings, and is left out', self.finish((*inputs,), 0))
        self.assertEqual(sorted(outputs()), ["turned", "y"])

    def test_unreadable_inputs_are_named(self) -> None:
        prepare(NEGATE, x=X, text=np.array(["a"]))
        np.savez("zipped", x=X)
        Path("zipped.npz").write_bytes(Path("zipped.npz").read_bytes()[:-30])
        Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
        os.mkfifo("pipe")
        for file, words in [
            ("lost.npy", "No such file"),
            ("text.npy", "it holds strings"),
            ("zipped.npz", "its zip archive is damaged"),
            ("short.npy", "it is cut short"),
            ("pipe", "it is not a regular file"),
        ]:
            self.fails(f"{file}: {words}", f"--input=x={file}")

    def test_a_broken_model_is_an_error(self) -> None:
        inputs = prepare(NEGATE, x=X)
        for broken in [b"", b"not a model", Path("model.onnx").read_bytes()[:30]]:
            Path("model.onnx").write_bytes(broken)
            self.fails("model.onnx: cannot load the model", *inputs, "-n2")
        prepare(NEGATE.replace("Neg", "Frobnicate"))
        self.fails("No Op registered for Frobnicate", *inputs, "-n3")
        huge = "<int64[1] s = {1000000000000000}> { c = ConstantOfShape(s)  y = Mul(x, c) }"
        self.fails("out of memory", *prepare(f"(float x) => (float[m] y) {huge}", x=X[0, 0]))

    @unittest.skipUnless(platform.machine() == "x86_64", "only there does the division trap")
    def test_a_crash_in_the_library_is_an_error(self) -> None:
        graph = "(int64[n] x) => (int64[n] y) <int64 m = {-1}> { y = Div(x, m) }"
        inputs = prepare(graph, x=np.array([-(2**63), 1]))
        done = subprocess.run(command(*inputs), capture_output=True, check=False)
        # A later library may well refuse it or wrap around.
        self.assertIn((done.returncode, bool(done.stderr)), [(1, True), (0, False)])

    def test_a_failed_or_killed_run_leaves_the_earlier_output(self) -> None:
        indices = np.zeros(200, np.int64)
        inputs = prepare(LOOK_UP, x=indices)
        earlier = self.infer(*inputs)["y"]
        indices[170] = 9
        np.save("x", indices)
        for ranks in "12":
            self.fails("rows 160 to 191", *inputs, "-n", ranks)
        self.fails("rank 2 failed", *inputs, "-n3")

        def fill_disk() -> None:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

        np.save("x", np.ones(5_000_000, np.int64))
        self.fails('cannot write "out/y.npy"', *inputs, preexec_fn=fill_disk)
        with subprocess.Popen(command(*inputs, "--batch-size=1")) as job:
            files = Path(f"/proc/{job.pid}/fd")
            while not any("/out/" in os.path.realpath(it) for it in files.iterdir()):
                self.assertIsNone(job.poll())
                time.sleep(0.01)
            job.kill()
        self.assertEqual(os.listdir("out"), ["y.npy"])
        assert_array_equal(outputs()["y"], earlier)

    def test_splitting_can_be_asked_for(self) -> None:
        inputs = prepare(NEGATE.replace("[n,", "[1,"), x=X)
        self.fails("unless you pass --batch-size 1", *inputs, status=2)
        assert_array_equal(self.infer(*inputs, "--batch-size=1", "-n2")["y"], -X)
        prepare(NEGATE.replace("Neg", "Softmax <axis = 0>"))
        found = self.infer(*inputs, "--split=always", "-n2")["y"]
        assert_allclose(found.sum(0), 4, rtol=1e-5)
        assert_allclose(self.infer(*inputs, "--split=never")["y"].sum(0), 1, rtol=1e-5)
        prepare(NEGATE.replace("Neg", "Transpose"))
        self.fails("has the shape [4, 32] for rows 0 to 31", *inputs, "--split=always")

    def test_falsely_declared_outputs_and_external_weights_work(self) -> None:
        model = model_of("(float[n, 4] x) => (float[1, 300] y) { y = MatMul(x, w) }")
        weights = np.tile(X[:4], 75)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        onnx.save(model, "model.onnx", save_as_external_data=True, location="weights.bin")
        np.save("x", X)
        assert_allclose(self.infer("--input=x.npy", "-n2")["y"], X @ weights, atol=1e-5)
        os.remove("weights.bin")
        self.fails("weights.bin", "--input=x.npy")

    def test_odd_output_names_stay_inside_the_folder(self) -> None:
        names = ["../escaped", f"{Path.cwd()}/absolute", "a/b", "a_b", "..", "長" * 200]
        model = model_of("(float[n, 4] x) => () { }")
        for name in names:
            model.graph.node.append(onnx.helper.make_node("Neg", ["x"], [name]))
            model.graph.output.append(onnx.ValueInfoProto(name=name))
        found = self.infer(*prepare(model, x=X), "-n2")
        self.assertEqual(sorted(os.listdir()), ["model.onnx", "out", "x.npy"])
        self.assertEqual([np.array_equal(it, -X) for it in found.values()], [True] * len(names))

    def test_memory_does_not_grow_with_the_input(self) -> None:
        inputs = prepare(NEGATE.replace("4]", "1024]"))
        measure = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""

        def peak_kib(rows: int, fortran: bool, file: str) -> int:
            x = npy.open_memmap("x.npy", "w+", np.float32, (rows, 1024), fortran)
            if file == "x.npz":
                np.savez_compressed(file, x)
            arguments = [sys.executable, "-c", measure, *command(*inputs, "--input", file, "-n2")]
            return int(subprocess.check_output(arguments))

        for form in [(False, "x.npy"), (True, "x.npy"), (False, "x.npz")]:
            self.assertLess(peak_kib(40_000, *form), peak_kib(5_000, *form) + 16_000)

    def test_a_terminal_gets_a_progress_bar(self) -> None:
        ours, theirs = pty.openpty()
        arguments = command(*prepare(NEGATE, x=X), "-n2")
        environment = {**os.environ, "TERM": "xterm"}
        subprocess.run(
            arguments, stdout=subprocess.DEVNULL, stderr=theirs, check=True, env=environment
        )
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal:
            shown = b""
            while b"101/101 rows" not in shown:
                shown += terminal.read(4096)

    def test_the_library_is_found_through_python_or_its_absence_is_explained(self) -> None:
        inputs = prepare(NEGATE, x=X)
        found = self.infer(*inputs, env={"PATH": str(Path(sys.executable).parent)})
        assert_array_equal(found["y"], -X)
        self.fails("pip install onnxruntime", *inputs, env={"ORT_DYLIB_PATH": "x.npy"})

    def test_minilm_matches_python_on_two_ranks(self) -> None:
        ids = np.random.default_rng(2).integers(1000, 30000, (10, 12))
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        safetensors.numpy.save_file(feeds, "tokens.safetensors")
        for name in ("model.onnx", "model_quantized.onnx"):
            Path("model.onnx").unlink(missing_ok=True)
            Path("model.onnx").symlink_to(Path(os.environ["MINILM"], name))
            session = onnxruntime.InferenceSession("model.onnx")
            batches = [{key: it[at : at + 4] for key, it in feeds.items()} for at in (0, 4, 8)]
            wanted = np.concatenate([session.run(None, batch)[0] for batch in batches])
            said = self.finish(("--input=tokens.safetensors", "-n2", "--batch-size=4"), 0)
            self.assertEqual(said.count("quantises dynamically"), "quantized" in name, said)
            assert_allclose(outputs()["last_hidden_state"], wanted, atol=1e-5, strict=True)


if __name__ == "__main__":
    unittest.main()
