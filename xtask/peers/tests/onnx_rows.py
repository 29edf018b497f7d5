"""`rankwise infer` gives what one whole run gives, and splits the models that allow it."""

import os
import re
import unittest

import numpy as np
import onnx
import onnxruntime
from numpy.testing import assert_allclose
from onnx_graphs import random_graph
from onnx_support import Case, X, model_of, outputs, prepare
from onnxruntime.quantization import quantize_dynamic

onnxruntime.set_default_logger_severity(4)

WHOLE = "running it on the whole input"
ROWS = 6
GRAPHS = int(os.environ.get("GRAPHS", "150"))
MIXES = "depend on the other rows"
COUNTS = "depends on the number of rows"
NO_ROWS = "does not have one row for each"
SCALE = "each batch's own scale"
QUANTIZE = "q, s, z = DynamicQuantizeLinear(x)"
# `c` lacks only the scale `s`.
PRODUCT = f"{QUANTIZE}  b = Cast <to = 2> (w6_6)  p = MatMulInteger(q, b, z)  c = Cast <to = 1> (p)"
# `b` is `x` as bytes, with the fixed scale `s` and zero point `z`.
BYTES = "s = Squeeze(w1)  z = Cast <to = 2> (three)  b = QuantizeLinear(x, s, z)"
ADD_LENGTH = "n = Size(r)  f = Cast <to = 1> (n)  y = Add(x, f)"
BACK = "y = DequantizeLinear(c, s, z)"
SIZE = "s = Shape(x)  n = Gather(s, i0)"
# Each row's index `r`, and a place `a` within that row. Then both as pairs, and as one number.
INDEX = f"{SIZE}  e = Squeeze(n)  r = Range(zero, e, one)  m = ReduceMax <keepdims = 0> (x, i2)"
INDEX += " a = ArgMax <axis = 1, keepdims = 0> (m)"
PAIRS = f"{INDEX}  u = Unsqueeze(r, i1)  v = Unsqueeze(a, i1)"
FLAT = f"{INDEX}  f = Flatten <axis = 2> (x)"
BODY = "b (int64 i, bool go, float[] h) => (bool on, float[] g) { on = Identity(go)"
STEP = "num_scan_inputs = 1, body = b (float[] h, float[] e) => (float[] g, float[] o) {"
STEP += " g = Add(h, e)  o = Identity(g) }"
LSTM = "LSTM <hidden_size = 2>"
FUNCTION = """<domain: "local", opset_import: ["" : 21]>
    Norm <along> (a) => (b) { b = Softmax <axis : int = @along> (a) }"""

# `x` is [rows, 4, 6]. A name such as `i0_m1` is the list [0, -1], and `w4_6` random weights.
INDEPENDENT = [
    "y = Softmax <axis = 1> (x)",
    "y = local.Norm <along = 2> (x)",
    "y = LayerNormalization(x, w6, w6)",
    "y, k = TopK(x, i2)",
    "t = Reshape(x, im1_6)  u = MatMul(t, w6_6)  y = Reshape(u, im1_24)",
    f"{SIZE}  m = Mul(n, i4)  c = Concat <axis = 0> (m, i6)  t = Reshape(x, c)  y = Reshape(t, s)",
    (
        "t = Transpose <perm = [1, 0, 2]> (x)  u = Reshape(t, im1_6)  v = Reshape(u, i4_m1_6)"
        " y = Transpose <perm = [1, 0, 2]> (v)"
    ),
    f"{SIZE}  c = Concat <axis = 0> (n, i1_6)  e = Expand(w6, c)  y = Concat <axis = 1> (e, x)",
    f"{SIZE}  y = Slice(x, i0, n, i0)",
    f"t = Transpose <perm = [1, 0, 2]> (x)  a, h = {LSTM} (t, w1_8_6, w1_8_2)  y = Squeeze(h, i0)",
    'y = Einsum <equation = "...ij,...kj->...ik"> (x, x)',
    "c = Conv <strides = [2], pads = [1, 1]> (x, w5_4_3)  y = Reshape(c, im1_15)",
    "p = MaxPool <kernel_shape = [3], strides = [2], ceil_mode = 1> (x)  y = Reshape(p, im1_12)",
    "y = BatchNormalization(x, w4, w4, w4, w4)",
    f'y = Loop <body = {BODY} g = Mul(h, x) }}> (three, "", x)',
    f"z = ReduceSum <keepdims = 0> (x, i1)  y, a = Scan <scan_input_axes = [1], {STEP}> (z, x)",
    (
        "w = ReduceMax <keepdims = 0> (w4)  c = Less(w, w)  y = If <then_branch = t () =>"
        " (float[] a) { a = Neg(x) }, else_branch = e () => (float[] b) { b = Abs(x) }> (c)"
    ),
    "f = Flatten(x)  y = ai.onnx.ml.Normalizer(f)",
    "y = com.microsoft.Attention <num_heads = 2> (x, w6_18, w18)",
    "y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x)",
    "y = com.microsoft.SkipLayerNormalization(x, x, w6)",
    f"{PAIRS}  p = Concat <axis = 1> (u, v)  y = GatherND(x, p)",
    f"{PAIRS} p = Concat <axis = 1> (u, v) w = Neg(x) g = GatherND(x, p)  y = ScatterND(w, p, g)",
    f"{FLAT}  b = Mul(r, i4)  k = Add(b, a)  y = Gather(f, k)",
    f"{BYTES}  c = com.microsoft.QLinearConcat <axis = 1> (s, z, b, s, z, b, s, z)  {BACK}",
    f"{BYTES}  c = com.microsoft.QLinearSoftmax <axis = 1, opset = 13> (b, s, z, s, z)  {BACK}",
    (f"{BYTES}  k = Less(x, w6) c = com.microsoft.QLinearWhere(k, b, s, z, z, s, z, s, z)  {BACK}"),
    f"{INDEX}  k = Add(a, one)  y = ReverseSequence <batch_axis = 0, time_axis = 1> (x, k)",
    "r = Reshape(x, im1_24_1)  f = STFT(r, three, w8)  y = Reshape(f, im1_60)",
    "unused = ReduceSum(x)  y = Neg(x)",
]
DEPENDENT = [
    ("y = Softmax <axis = 0> (x)", MIXES),
    ("y = local.Norm <along = 0> (x)", MIXES),
    ("y = LayerNormalization <axis = 0> (x, w1)", MIXES),
    ("m = ReduceMean(x, i0)  y = Sub(x, m)", MIXES),
    ("y = ReduceMean <keepdims = 0> (x)", MIXES),
    ("y = Slice(x, im1, im999, i0, im1)", MIXES),
    ("p = Pad(x, i1_0_0_m1_0_0)  y = Add(x, p)", MIXES),
    ("y = Add(x, w6_1_1)", MIXES),
    ("y = Transpose(x)", NO_ROWS),
    ("y = Reshape(x, im1_6)", NO_ROWS),
    ("y = Neg(w6_4)", NO_ROWS),
    ("t = Transpose(x)  s = Shape(x)  y = Reshape(t, s)", MIXES),
    ("f = Flatten(x)  g = Gemm <transB = 1> (f, f)  y = MatMul(g, f)", MIXES),
    ('y = Einsum <equation = "aij,bij->aij"> (x, x)', MIXES),
    (f"{SIZE}  f = Cast <to = 1> (n)  y = Div(x, f)", COUNTS),
    ("n = Size(x)  f = Cast <to = 1> (n)  y = Mul(x, f)", COUNTS),
    (f"{SIZE}  y = Tile(x, s)", "may let rows"),
    (f"{INDEX}  y = Cast <to = 1> (r)", "each row's place"),
    (f"{INDEX}  y = Gather(w6_2, r)", "each row's place"),
    (f"{INDEX}  y = Gather(x, a)", MIXES),
    (f"{PAIRS}  p = Concat <axis = 1> (v, v)  y = GatherND(x, p)", MIXES),
    (f"{PAIRS}  t = Mod(u, i4)  p = Concat <axis = 1> (u, t)  y = GatherND(x, p)", MIXES),
    (f"{FLAT}  b = Mul(r, i3)  k = Add(b, a)  y = Gather(f, k)", MIXES),
    (f"{FLAT}  b = Mul(r, i4)  k = Add(b, im1)  y = Gather(f, k)", MIXES),
    ("m = ReduceMax(x, i1)  y = Squeeze(m)", COUNTS),
    ("p, k = MaxPool <kernel_shape = [2]> (x)  y = Cast <to = 1> (k)", "may let rows"),
    ("y, m, v = BatchNormalization <training_mode = 1> (x, w4, w4, w4, w4)", MIXES),
    (f"y = {LSTM} (x, w1_8_6, w1_8_2)", "as steps in time"),
    (f"a, y = Scan <{STEP}> (w4_6, x)", MIXES),
    (f'y = Loop <body = {BODY} g = Softmax <axis = 0> (h) }}> (three, "", x)', MIXES),
    (f'{SIZE}  y = Loop <body = {BODY} g = Add(h, x) }}> (n, "", x)', MIXES),
    (
        (
            f"{SIZE}  c = Less(n, i5)  y = If <then_branch = t () => (float[] a) {{ a = Neg(x) }},"
            " else_branch = e () => (float[] b) { b = Abs(x) }> (c)"
        ),
        MIXES,
    ),
    ("r = RandomNormalLike <seed = 1.0> (x)  y = Add(x, r)", "random numbers"),
    ("r = RandomNormal <seed = 1.0, shape = [6]> ()  y = Add(x, r)", "random numbers"),
    ('t = Cast <to = 9> (three)  y = Dropout <seed = 1> (x, "", t)', "random numbers"),
    ("y = MeanVarianceNormalization <axes = [0]> (x)", "not known to keep rows apart"),
    ("y = ReverseSequence(x, i6_6_6_6)", MIXES),
    ("t = Transpose(x)  r = Reshape(t, i24_m1_1)  y = STFT(r, three, w2)", MIXES),
    (
        f"{BYTES}  c = com.microsoft.QLinearConcat <axis = 0> (s, z, b, s, z, b, s, z)  {BACK}",
        MIXES,
    ),
    (
        f"{BYTES}  c = com.microsoft.QLinearSoftmax <axis = 0, opset = 13> (b, s, z, s, z)  {BACK}",
        MIXES,
    ),
    (f"{QUANTIZE}  y = Div(x, s)", SCALE),
    (f"{QUANTIZE}  y = Mul(x, s)", SCALE),
    (f"{QUANTIZE}  c = Cast <to = 1> (q)  y = Mul(c, s)", SCALE),
    (f"{QUANTIZE}  y = DequantizeLinear(q, s)", SCALE),
    (f"{QUANTIZE}  k = Cast <to = 7> (z)  r = Range(zero, k, one)  {ADD_LENGTH}", SCALE),
    (f"{PRODUCT}  y = Identity(c)", SCALE),
    (f"{PRODUCT}  t = Mul(s, s)  y = Mul(c, t)", SCALE),
    (f"{PRODUCT}  t = Add(c, w6)  y = Mul(t, s)", SCALE),
    (f"{PRODUCT}  e = Exp(x)  u, t, v = DynamicQuantizeLinear(e)  y = Mul(c, t)", SCALE),
]


def with_constants(body: str, shape: str = "n, 4, 6") -> onnx.ModelProto:
    model = model_of(f"(float[{shape}] x) => (float[] y) {{ {body} }} {FUNCTION}")
    random = np.random.default_rng(3)
    constants = {"zero": np.array(0), "one": np.array(1), "three": np.array(3)}
    for name in sorted(set(re.findall(r"\b[iw]m?\d[\dm_]*", body))):
        numbers = [int(it) for it in name[1:].replace("m", "-").split("_")]
        weights = random.uniform(0.1, 1, numbers).astype(np.float32) if name[0] == "w" else None
        constants[name] = np.array(numbers) if weights is None else weights
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in constants.items())
    return model


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(4).standard_normal(shape).astype(np.float32)


def whole_run(**arrays: np.ndarray) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession("model.onnx", options).run(["y"], arrays)[0]


class Rows(Case):
    def check(self, model: str | onnx.ModelProto, *options: str, **arrays: np.ndarray) -> str:
        """Compares with one whole run, and returns what the command said."""
        inputs = prepare(model, **arrays)
        said = self.finish((*inputs, *options), 0)
        assert_allclose(outputs()["y"], whole_run(**arrays), rtol=1e-4, atol=1e-4, strict=True)
        return said

    def test_models_whose_rows_are_independent_are_split(self) -> None:
        for body in INDEPENDENT:
            with self.subTest(body):
                said = self.check(with_constants(body), "--batch-size=5", x=normal(ROWS, 4, 6))
                self.assertEqual(said, "")

    def test_other_models_run_whole_on_one_rank_and_are_refused_on_several(self) -> None:
        for body, reason in DEPENDENT:
            with self.subTest(body):
                said = self.check(with_constants(body), "--batch-size=4", x=normal(ROWS, 4, 6))
                self.assertRegex(said, f"{reason}.*{WHOLE}")
                self.fails(reason, "--input=x.npy", "--batch-size=4", "-n2")

    def test_rows_that_happen_to_agree_prove_nothing(self) -> None:
        x = np.ones(101, np.float32)
        x[70] = 2
        model = with_constants("m = ReduceMax(x)  y = Div(x, m)", "n")
        self.assertIn('the ReduceMax node "m"', self.check(model, x=x))

    def test_an_output_whose_shape_depends_on_the_data_is_computed_whole(self) -> None:
        graph = "(float[n, 4] x, bool[n] k) => (float[] y) { y = Compress <axis = 0> (x, k) }"
        self.assertIn(WHOLE, self.check(graph, x=X, k=np.arange(101) != 70))

    def test_a_model_with_no_free_first_axis_is_computed_whole(self) -> None:
        self.assertIn(WHOLE, self.check(with_constants("y = Neg(x)", "101, 4"), x=X))
        self.fails("no input has a first axis of free length", "--input=x.npy", "-n2")

    def test_a_table_with_a_free_first_axis_goes_whole_into_every_batch(self) -> None:
        graph = "(float[m, 4] t, float[n, 4] x) => (float[] y) { y = Gemm <transB = 1> (x, t) }"
        for table in (X[:50], X[::-1], np.vstack([X, X])):
            self.assertEqual(self.check(graph, "-n2", x=X, t=table), "")

    def test_a_quantised_model_is_split_only_if_its_rows_are_otherwise_independent(self) -> None:
        x = normal(64, 4, 6) + np.linspace(-5, 5, 64, dtype=np.float32)[:, None, None]
        turned = "t = Transpose <perm = [1, 0, 2]> (x)"
        for body, is_split in [
            (f"y = {LSTM} (x, w1_8_6, w1_8_2)", False),
            ("m = ReduceMean(x, i0)  c = Sub(x, m)  y = MatMul(c, w6_6)", False),
            (f"{turned}  a, h = {LSTM} (t, w1_8_6, w1_8_2)  y = Squeeze(h, i0)", True),
            ("c = Conv(x, w5_4_3, w5)  y = MatMul(c, w4_4)", True),
            ("t = Transpose <perm = [0, 2, 1]> (x)  y = MatMul(x, t)", True),
            ("y = com.microsoft.Attention <num_heads = 2> (x, w6_18, w18)", True),
        ]:
            with self.subTest(body):
                model = with_constants(body)
                del model.functions[:]
                options = {"DefaultTensorType": 1, "MatMulConstBOnly": False}
                quantize_dynamic(model, "model.onnx", extra_options=options)
                np.save("x", x)
                # Each thread of a quantised LSTM has scales of its own.
                said = self.finish(("--input=x.npy", "--threads=1"), 0)
                self.assertIn("quantises dynamically" if is_split else WHOLE, said)
                wanted = [whole_run(x=it) for it in np.split(x, 2 if is_split else 1)]
                assert_allclose(outputs()["y"], np.concatenate(wanted), atol=1e-5, strict=True)

    def test_fused_operators_undo_a_quantisation_too(self) -> None:
        turned = "t = Transpose <perm = [0, 2, 1]> (x)  b, u, v = DynamicQuantizeLinear(t)"
        for product in [
            "y = com.microsoft.DynamicQuantizeMatMul(x, b, u, v)",
            f"{QUANTIZE}  y = com.microsoft.MatMulIntegerToFloat(q, b, u, s, z, v)",
            "y = DequantizeLinear(b, u, v)",
        ]:
            with self.subTest(product):
                inputs = prepare(with_constants(f"{turned}  {product}"), x=normal(64, 4, 6))
                self.assertIn("quantises dynamically", self.finish((*inputs, "-n2"), 0))

    def test_random_graphs_give_what_one_whole_run_gives(self) -> None:
        split = 0
        for seed in range(GRAPHS):
            model, x = random_graph(seed, ROWS)
            with self.subTest(seed=seed, graph=onnx.printer.to_text(model.graph)):
                split += WHOLE not in self.check(model, f"--batch-size={seed % 4 + 1}", x=x)
        self.assertTrue(GRAPHS / 5 < split < GRAPHS * 4 / 5, split)


if __name__ == "__main__":
    unittest.main()
