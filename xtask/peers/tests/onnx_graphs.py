"""Random graphs that move the rows about, and often mix them."""

import contextlib
import math
import random

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class Builder:
    """Grows a chain of nodes. ONNX Runtime runs each new one, and so gives its shape."""

    def __init__(self, seed: int, rows: int) -> None:
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.rows = rows
        rest = self.random.choices([1, 2, 3, 4, rows], k=self.random.randint(1, 3))
        self.x = self.numbers.standard_normal([rows, *rest]).astype(np.float32)
        self.nodes: list[onnx.NodeProto] = []
        self.last, self.shape = "x", list(self.x.shape)

    def node(self, operator: str, *inputs: object, outputs: int = 1, **attributes: object) -> str:
        """An input is a name, or else the value of a constant."""
        names = [it if isinstance(it, str) else self.constant(it) for it in inputs]
        made = [f"v{len(self.nodes)}_{it}" for it in range(outputs)]
        self.nodes.append(helper.make_node(operator, names, made, **attributes))
        return made[0]

    def constant(self, value: object) -> str:
        return self.node("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def weights(self, *shape: int) -> np.ndarray:
        return self.numbers.uniform(-1, 1, shape).astype(np.float32)

    def sizes(self, shape: list[int]) -> str:
        """Writes one length that could hold the rows as an exporter would."""
        parts: list[object] = [[it] for it in shape]
        if places := [at for at, it in enumerate(shape) if it % self.rows == 0]:
            at = self.random.choice(places)
            count = self.node("Mul", self.node("Shape", "x", end=1), [shape[at] // self.rows])
            parts[at] = self.random.choice([count, count, [-1]])
        return self.node("Concat", *parts, axis=0)

    def step(self) -> str:
        pick, node, v, shape = self.random.choice, self.node, self.last, self.shape
        rank, total = len(shape), math.prod(shape)
        axis = self.random.randrange(-rank, rank)
        length = shape[axis]
        first = pick([it for it in range(1, total + 1) if total % it == 0])
        second = pick([it for it in range(1, total + 1) if total // first % it == 0])
        factors = [first, second, total // first // second]
        order = self.random.sample(range(rank), rank)
        letters = "abcdefgh"[:rank]
        window = {
            "kernel_shape": [pick([1, 2, 3]) for _ in shape[2:]],
            "strides": [pick([1, 2]) for _ in shape[2:]],
            "pads": [pick([0, 1]) for _ in shape[2:] * 2],
        }
        kernel = window["kernel_shape"]
        turned = [it if at != axis % rank else 2 for at, it in enumerate(shape)]
        return pick(
            [
                lambda: node("Transpose", v, perm=order),
                lambda: node("Transpose", v, perm=order),
                lambda: node("Reshape", v, self.sizes(factors)),
                lambda: node("Reshape", v, self.sizes([first, total // first])),
                lambda: node("Flatten", v, axis=axis),
                lambda: node("Unsqueeze", v, [axis]),
                lambda: node("Squeeze", v, [axis]),
                lambda: node("Softmax", v, axis=axis),
                lambda: node("CumSum", v, axis),
                lambda: node("ReduceSum", v, [axis], keepdims=pick([0, 1])),
                lambda: node("TopK", v, [1], axis=axis, outputs=2),
                lambda: node("Trilu", v),
                lambda: node("Add", v, self.weights(*[pick([1, it]) for it in shape])),
                lambda: node("Mul", v, "x"),
                lambda: node("Add", v, node("Transpose", v, perm=order)),
                lambda: node("MatMul", v, self.weights(shape[-1], 3)),
                lambda: node("MatMul", self.weights(2, shape[-2]), v),
                lambda: node("Einsum", v, v, equation=f"{letters},{letters}->{letters[:axis]}"),
                lambda: node("Concat", v, node("Neg", v), axis=axis),
                lambda: node("Split", v, axis=axis, num_outputs=2, outputs=2),
                lambda: node("Slice", v, [pick([0, 1, -2])], [pick([-1, 2**62])], [axis]),
                lambda: node("Slice", v, [-1], [-99], [axis], [pick([-1, -2])]),
                lambda: node("Pad", v, [pick([0, 0, 0, 1, -1]) for _ in shape * 2]),
                lambda: node("Gather", v, pick([length - 1, [0, length - 1]]), axis=axis),
                lambda: node("GatherElements", v, node("ArgMax", v, axis=axis), axis=axis),
                lambda: node("GatherElements", v, np.zeros(turned, np.int64), axis=axis),
                lambda: node("Tile", v, [pick([1, 1, 2]) for _ in shape]),
                lambda: node("Expand", v, self.sizes([pick([2, self.rows]), *[1] * rank])),
                lambda: node("Resize", v, "", np.float32([pick([1, 1, 1.5]) for _ in shape])),
                lambda: node("Conv", v, self.weights(2, shape[1], *kernel), **window),
                lambda: node("ConvTranspose", v, self.weights(shape[1], 2, *kernel), **window),
                lambda: node("MaxPool", v, ceil_mode=pick([0, 1]), **window),
                lambda: node("GlobalAveragePool", v),
            ]
        )()

    def grow(self, name: str) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(self.model(name).SerializeToString(), options)
        (y,) = session.run(None, {"x": self.x})
        if y.ndim and 0 < y.size < 5000 and np.all(abs(y) < 100):
            self.last, self.shape = name, list(y.shape)

    def model(self, name: str) -> onnx.ModelProto:
        x = helper.make_tensor_value_info("x", 1, ["n", *self.x.shape[1:]])
        y = helper.make_tensor_value_info("y", 1, None)
        nodes = [*self.nodes, helper.make_node("Identity", [name], ["y"])]
        opsets = [helper.make_opsetid("", 21)]
        graph = helper.make_graph(nodes, "random", [x], [y])
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def random_graph(seed: int, rows: int) -> tuple[onnx.ModelProto, np.ndarray]:
    """A model, and its input `x`."""
    builder = Builder(seed, rows)
    for _ in range(builder.random.randint(1, 6)):
        kept, last = len(builder.nodes), builder.last
        # Many of the steps don't fit the tensor at hand.
        with contextlib.suppress(Exception):
            builder.grow(builder.step())
        if builder.last == last:
            del builder.nodes[kept:]
    # Ends in something that looks like rows, whether or not it is.
    last, shape = builder.last, builder.shape
    if places := [at for at, it in enumerate(shape) if it % rows == 0]:
        first = builder.random.choice(places)
        order = [first, *(at for at in range(len(shape)) if at != first)]
        turned = builder.node("Transpose", last, perm=order)
        last = builder.node("Reshape", turned, [-1, math.prod(shape) // rows])
    return builder.model(last), builder.x
