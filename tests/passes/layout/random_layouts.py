"""Seeded graphs of layout operators. Shapes are tracked, which keeps every node valid."""

import math
import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper

END = 2**63 - 1
# The dynamic dims stand in as primes that no fixed size contains.
DYNAMIC = {"N": 11, "T": 13}


def is_fixed(size):
    return all(size % prime for prime in DYNAMIC.values())


class RandomLayout:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.opset = rng.choice([9, 11, 13, 15, 18, 21])
        self.nodes, self.weights, self.shapes = [], [], {}
        dims = [rng.choice([1, 2, 3, 4, 4, 6]) for _ in range(rng.randint(2, 4))]
        for axis, name in enumerate(DYNAMIC):
            if rng.random() < 0.5 and axis < len(dims) - 1:
                dims[axis] = name
        self.shapes["x"] = tuple(DYNAMIC.get(dim, dim) for dim in dims)
        moves = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        moves = (
            rng.sample(moves, rng.randint(2, 6)) + [self.add_transpose, self.add_reshape][: rng.randint(0, 2)]
        )
        for _ in range(rng.randint(3, 14)):
            names = [
                name for name, shape in self.shapes.items() if 0 < len(shape) < 6 and math.prod(shape) < 10**5
            ]
            rng.choice(moves)(names[-1] if rng.random() < 0.75 else rng.choice(names))
        self.node("Neg", [list(self.shapes)[-1]], list(self.shapes.values())[-1])
        read = {name for node in self.nodes for name in node.input}
        outputs = [n for n in self.shapes if n != "x" and (n not in read or rng.random() < 0.04)]
        graph = helper.make_graph(
            self.nodes,
            "g",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, dims)],
            [
                helper.make_tensor_value_info(n, TensorProto.FLOAT, [None] * len(self.shapes[n]))
                for n in outputs
            ],
            self.weights,
        )
        self.model = helper.make_model(
            graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)]
        )

    def const(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"k{len(self.weights)}"))
        return self.weights[-1].name

    def ints(self, numbers):
        return self.const(np.array(numbers, np.int64))

    def floats(self, shape):
        return self.const(np.random.default_rng(len(self.weights)).standard_normal(shape).astype(np.float32))

    def node(self, op, inputs, *shapes, **attributes):
        names = [f"v{len(self.shapes) + index}" for index in range(len(shapes))]
        self.shapes.update(zip(names, map(tuple, shapes), strict=True))
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names[0] if len(names) == 1 else names

    def listed(self, op, x, name, numbers, since, *shapes, **attributes):
        if self.opset < since:
            return self.node(op, [x], *shapes, **{name: numbers}, **attributes)
        return self.node(op, [x, self.ints(numbers)], *shapes, **attributes)

    def axis(self, x, fixed=False):
        axes = [axis for axis, size in enumerate(self.shapes[x]) if is_fixed(size) or not fixed]
        return self.rng.choice(axes) if axes else None

    def spelt(self, axis, x):
        return axis - len(self.shapes[x]) if self.opset >= 11 and self.rng.random() < 0.4 else axis

    def resized(self, x, axis, *sizes):
        return (*self.shapes[x][:axis], *sizes, *self.shapes[x][axis + 1 :])

    def transpose(self, x, perm):
        return self.node("Transpose", [x], [self.shapes[x][axis] for axis in perm], perm=perm)

    def reshape(self, x, shape):
        source = self.shapes[x]
        target = [
            size if is_fixed(size) else 0 if source[axis : axis + 1] == (size,) else -1
            for axis, size in enumerate(shape)
        ]
        return self.node("Reshape", [x, self.ints(target)], shape) if target.count(-1) < 2 else x

    def cut(self, x, axis, start, end, step=1):
        size = len(range(self.shapes[x][axis])[start:end:step])
        if size == 0 or (step != 1 and self.opset < 10):
            return x
        shape = self.resized(x, axis, size)
        if self.opset < 10:
            return self.node("Slice", [x], shape, starts=[start], ends=[end], axes=[axis])
        return self.node(
            "Slice", [x, *[self.ints([n]) for n in (start, end, self.spelt(axis, x), step)]], shape
        )

    def concat(self, parts, axis):
        shape = self.resized(parts[0], axis, sum(self.shapes[part][axis] for part in parts))
        return self.node("Concat", parts, shape, axis=self.spelt(axis, parts[0]))

    def add_transpose(self, x):
        return self.transpose(x, self.rng.sample(range(len(self.shapes[x])), len(self.shapes[x])))

    def add_sandwich(self, x):
        perm = self.rng.sample(range(len(self.shapes[x])), len(self.shapes[x]))
        inner = self.transpose(x, perm)
        for _ in range(self.rng.randint(1, 3)):
            moves = [
                self.add_unary,
                self.add_binary,
                self.add_softmax,
                self.add_pad,
                self.add_slice,
                self.add_concat,
            ]
            inner = self.rng.choice([*moves, self.add_tile, self.add_norm])(inner)
        return self.transpose(inner, np.argsort(perm).tolist())

    def add_reshape(self, x):
        shape, axis = self.shapes[x], self.axis(x)
        if self.rng.random() < 0.5 and axis + 1 < len(shape):
            return self.reshape(x, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))
        factor = self.rng.choice([f for f in (1, 2, 3) if shape[axis] % f == 0])
        return self.reshape(x, self.resized(x, axis, *self.rng.sample([factor, shape[axis] // factor], 2)))

    def add_unit_axis(self, x):
        shape, axis = self.shapes[x], self.axis(x)
        if shape[axis] == 1 and len(shape) > 1:
            return self.listed("Squeeze", x, "axes", [self.spelt(axis, x)], 13, self.resized(x, axis))
        return self.listed("Unsqueeze", x, "axes", [axis], 13, self.resized(x, axis, 1, shape[axis]))

    def add_flatten(self, x):
        shape, axis = self.shapes[x], self.axis(x)
        return self.node("Flatten", [x], (math.prod(shape[:axis]), math.prod(shape[axis:])), axis=axis)

    def add_unary(self, x):
        return self.node(self.rng.choice(["Relu", "Tanh"]), [x], self.shapes[x])

    def add_binary(self, x):
        shape = self.shapes[x]
        sizes = [size if is_fixed(size) and self.rng.random() < 0.5 else 1 for size in shape]
        others = [name for name, other in self.shapes.items() if other == shape]
        other = (
            self.floats(sizes[self.rng.randint(0, len(shape)) :])
            if self.rng.random() < 0.6
            else self.rng.choice(others)
        )
        return self.node(self.rng.choice(["Add", "Sub", "Mul", "Max"]), self.rng.sample([x, other], 2), shape)

    def add_softmax(self, x):
        return self.node("Softmax", [x], self.shapes[x], axis=self.spelt(self.axis(x), x))

    def add_norm(self, x):
        axis = self.axis(x)
        mean = self.listed("ReduceMean", x, "axes", [self.spelt(axis, x)], 18, self.resized(x, axis, 1))
        return self.node("Sub", [x, mean], self.shapes[x])

    def add_reduction(self, x):
        axis, keeps = self.axis(x), self.rng.randint(0, 1)
        shape = self.resized(x, axis, *[1] * keeps)
        return self.listed("ReduceSum", x, "axes", [self.spelt(axis, x)], 13, shape, keepdims=keeps)

    def add_pad(self, x):
        pads = [self.rng.randint(0, 1) * is_fixed(size) for size in self.shapes[x] * 2]
        shape = [size + sum(pads[axis :: len(pads) // 2]) for axis, size in enumerate(self.shapes[x])]
        return self.listed("Pad", x, "pads", pads, 11, shape)

    def add_tile(self, x):
        repeats = [self.rng.choice([1, 1, 2]) for _ in self.shapes[x]]
        return self.node("Tile", [x, self.ints(repeats)], np.multiply(self.shapes[x], repeats).tolist())

    def add_slice(self, x):
        if (axis := self.axis(x, fixed=True)) is None:
            return x
        step = self.rng.choice([1, 1, 1, 2, -1])
        return self.cut(
            x, axis, self.rng.randint(-3, 2), self.rng.choice([-1, 1, 2, 3, END if step > 0 else -END]), step
        )

    def add_gather(self, x):
        if (axis := self.axis(x, fixed=True)) is None:
            return x
        size, sizes = self.shapes[x][axis], self.rng.choice([(), (1,), (2,)])
        indices = [self.rng.randrange(-size * (self.opset >= 11), size) for _ in range(math.prod(sizes))]
        return self.node(
            "Gather", [x, self.ints(np.reshape(indices, sizes))], self.resized(x, axis, *sizes), axis=axis
        )

    def add_concat(self, x):
        axis = self.axis(x)
        others = [
            n
            for n, s in self.shapes.items()
            if len(s) > axis and self.resized(n, axis) == self.resized(x, axis)
        ]
        others = [n for n in others if is_fixed(self.shapes[n][axis]) and is_fixed(self.shapes[x][axis])] or [
            x
        ]
        return self.concat(self.rng.sample([x, self.rng.choice(others)], 2), axis)

    def add_pieces(self, x):
        """Cut an axis up, treat the pieces alike or not, and often join them again."""
        axis = self.axis(x, fixed=True)
        if axis is None or (size := self.shapes[x][axis]) < 2:
            return x
        count = self.rng.choice([n for n in (2, 3) if n <= size])
        sizes = [size // count] * (count - 1) + [size - size // count * (count - 1)]
        if self.rng.random() < 0.5:
            parts = self.listed(
                "Split", x, "split", sizes, 13, *[self.resized(x, axis, s) for s in sizes], axis=axis
            )
        else:
            parts = [self.cut(x, axis, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(count)]
        for move in self.rng.choices(
            [self.add_unary, self.add_unit_axis, self.add_reshape, self.add_transpose],
            k=self.rng.randint(0, 2),
        ):
            state = self.rng.getstate()
            for index, part in enumerate(parts):
                if self.rng.random() < 0.85:
                    self.rng.setstate(state)
                parts[index] = move(part)
        if self.rng.random() < 0.3:
            self.rng.shuffle(parts)
        axis = min(axis, len(self.shapes[parts[0]]) - 1)
        alike = len({(len(self.shapes[p]), self.resized(p, axis)) for p in parts}) == 1
        return (
            self.concat(parts, axis)
            if alike and all(is_fixed(self.shapes[p][axis]) for p in parts)
            else parts[-1]
        )

    def add_linear(self, x):
        shape = self.shapes[x]
        for _ in range(self.rng.randint(1, 4) if is_fixed(shape[-1]) else 0):
            width = self.rng.choice([shape[-1], 4])
            y = self.node("MatMul", [x, self.floats((self.shapes[x][-1], width))], (*shape[:-1], width))
            x = self.add_unary(self.node("Add", [y, self.floats(width)], self.shapes[y]))
        return x
