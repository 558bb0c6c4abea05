"""Seeded random graphs that compute with their own shapes, and feeds at sizes 0, 1 and distinct primes."""

import random

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from tests.infer.witness import run_if_accepted
from tests.support import session

END = 2**63 - 1
INPUTS = {"a": ("N", "T", 6), "b": ("M", "U", 6), "c": ("K", "V")}
# Most graphs need some sizes to agree, so most feeds make them.
BASE = {"N": 2, "T": 5, "M": 2, "U": 5, "K": 2, "V": 5}


def feed_of(sizes):
    feed = {}
    for seed, (name, dims) in enumerate(INPUTS.items()):
        shape = [sizes.get(dim, dim) for dim in dims]
        feed[name] = np.random.default_rng(seed).integers(-9, 9, shape).astype(np.float32)
    return feed


def feeds(seed):
    rng = random.Random(seed)
    pairs = [(2, 5), (3, 7), (1, 1), (0, 0), (0, 3), (3, 0), (1, 2), (7, 1), (2, 3)]
    alike = [dict(zip(BASE, pair * 3, strict=True)) for pair in pairs]
    apart = [
        sizes | {name: rng.choice([0, 1, 1, 2, 3, 11]) for name in rng.sample(list(BASE), rng.randint(1, 2))}
        for sizes in alike * 2
    ]
    return [feed_of(sizes) for sizes in alike + apart]


class _Grower:
    """Adds one motif at a time, and keeps it if onnxruntime runs it on the base feed."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.opset = self.rng.choice([13, 13, 15, 18, 21])
        self.nodes, self.constants, self.count = [], [], 0
        self.tensors = {name: array.shape for name, array in feed_of(BASE).items()}

    def model(self, outputs):
        inputs = [helper.make_tensor_value_info(n, TensorProto.FLOAT, dims) for n, dims in INPUTS.items()]
        results = [ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "g", inputs, results, self.constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])

    def grow(self):
        kept = len(self.nodes), len(self.constants)
        x = self.pick(list(self.tensors)[-3:] if self.rng.random() < 0.7 else list(self.tensors))
        made = self.pick(_MOTIFS)(self, x, len(self.tensors[x]))
        try:
            found = run_if_accepted(session(self.model([made])), feed_of(BASE))
        except Exception as error:
            if "ONNXRuntimeError" not in str(error):
                raise
            found = None
        if found and 0 < found[0].ndim <= 5 and 0 < found[0].size <= 3000:
            self.tensors[made] = found[0].shape
        else:
            del self.nodes[kept[0] :], self.constants[kept[1] :]

    def pick(self, options):
        return self.rng.choice(options)

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def op(self, op, *inputs, **attributes):
        names = []
        for item in inputs:
            names.append(item if isinstance(item, str) else self.name())
            if not isinstance(item, str):
                self.constants.append(numpy_helper.from_array(np.asarray(item), names[-1]))
        self.nodes.append(helper.make_node(op, names, [self.name()], **attributes))
        return self.nodes[-1].output[0]

    def dim(self, x, axis):
        """Return a list of one size: this axis's, or another's that is equal on the base feed."""
        if self.rng.random() < 0.3:
            size = self.tensors[x][axis]
            twins = [(n, i) for n, shape in self.tensors.items() for i, d in enumerate(shape) if d == size]
            x, axis = self.pick(twins)
        shape = self.op("Shape", x)
        if self.rng.random() < 0.15:
            shape = self.op("Cast", self.op("Cast", shape, to=TensorProto.INT32), to=TensorProto.INT64)
        if self.rng.random() < 0.5:
            return self.op("Unsqueeze", self.op("Gather", shape, axis), [0])
        return self.op("Slice", shape, [axis], [axis + 1])

    def number(self, x, axis, depth=2):
        """Return a list of one integer, computed from sizes."""
        if not depth or self.rng.random() < 0.3:
            return self.dim(x, axis)
        left = self.number(x, axis, depth - 1)
        other = self.pick(list(self.tensors))
        right = self.pick([[1], [2], [3], [-2], None])
        kind = self.pick(["Add", "Sub", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Neg", "Where"])
        if kind in ("Div", "Mod"):
            return self.op(kind, left, right or [4])
        right = right or self.dim(other, self.rng.randrange(len(self.tensors[other])))
        if kind == "Where":
            test = self.op(
                self.pick(["Less", "Equal", "GreaterOrEqual"]), left, self.pick([right, [0], [-1]])
            )
            return self.op("Where", test, right, left)
        return self.op(kind, left) if kind == "Neg" else self.op(kind, *self.rng.sample([left, right], 2))

    def join(self, parts):
        return self.op("Concat", *parts, axis=0)

    def dims(self, x):
        return [self.dim(x, axis) for axis in range(len(self.tensors[x]))]

    def positions(self, x, axis, rank=1, place=0):
        limit = self.number(x, axis, self.pick([0, 0, 0, 1]))
        line = self.op(
            "Range", self.pick([0, 0, 0, 1]), self.op("Squeeze", limit, [0]), self.pick([1, 1, 1, 2])
        )
        return self.op("Unsqueeze", line, [i for i in range(rank) if i != place]) if rank > 1 else line


def _reshape(g, x, rank):
    parts, axis = g.dims(x), g.rng.randrange(rank)
    kind = g.pick(["merge", "split", "swap", "same"])
    if kind == "merge" and axis:
        parts[axis - 1 : axis + 1] = [g.op("Mul", parts[axis - 1], parts[axis])]
    elif kind == "split":
        factor = g.pick([[1], [2], [3], g.dim("a", 1), g.dim("a", 0)])
        rest = g.op("Div", parts[axis], factor) if isinstance(factor, list) else [-1]
        parts[axis : axis + 1] = g.rng.sample([factor, rest], 2)
    elif kind == "swap":
        g.rng.shuffle(parts)
    if g.rng.random() < 0.5:
        parts[g.rng.randrange(len(parts))] = g.pick([[-1], [-1], [0]])
    literal = {"allowzero": 1} if g.opset > 13 and g.rng.random() < 0.3 else {}
    return g.op("Reshape", x, g.join(parts), **literal)


def _slice(g, x, rank):
    axis = g.rng.randrange(rank)
    fixed = [[0], [1], [2], [-1], [-2], [-3], [END], [-END]]
    start, end = (g.pick(fixed) if g.rng.random() < 0.5 else g.number(x, axis) for _ in range(2))
    return g.op("Slice", x, start, end, [axis - g.pick([0, rank])], g.pick([[1], [1], [1], [2], [-1], [-2]]))


def _spread(g, x, rank):
    target = g.join([g.pick([size, size, [1]]) for size in g.dims(x)][g.pick([0, 0, rank - 1]) :])
    if g.rng.random() < 0.5:
        fill = numpy_helper.from_array(np.float32([g.pick([0, 1, 2])]))
        spread = g.op("ConstantOfShape", target, value=fill)
    else:
        spread = g.op("Expand", g.pick([*g.tensors, np.float32([[1]]), np.float32(0)]), target)
    spread = g.pick([spread, spread, g.op("Neg", spread)])
    other = g.pick([x, x, np.float32(3), g.pick(list(g.tensors))])
    return g.op(g.pick(["Add", "Mul", "Sub", "Max"]), *g.rng.sample([other, spread], 2))


def _pad_or_tile(g, x, rank):
    axis = g.rng.randrange(rank)
    if g.rng.random() < 0.5:
        return g.op("Tile", x, g.join([g.number(x, 0, 1) if i == axis else [1] for i in range(rank)]))
    grown = g.op("Max", g.number(x, axis), [0])
    return g.op("Pad", x, g.join([g.pick([grown, [0], [0], [1]]) for _ in range(2 * rank)]))


def _combine(g, x, rank):
    other = g.pick(list(g.tensors))
    kind = g.pick(["Add", "Concat", "MatMul"])
    if kind == "Concat":
        return g.op(kind, x, other, axis=g.rng.randrange(rank))
    if kind == "MatMul" and (count := len(g.tensors[other])) > 1:
        other = g.op("Transpose", other, perm=[*range(count - 2), count - 1, count - 2])
    return g.op(kind, x, other)


def _rearrange(g, x, rank):
    axis = g.rng.randrange(rank)
    return g.pick([
        lambda: g.op("Transpose", x, perm=g.rng.sample(range(rank), rank)),
        lambda: g.op("Unsqueeze", x, [axis]),
        lambda: g.op("Squeeze", x, [axis]),
        lambda: g.op("Flatten", x, axis=axis),
        lambda: g.op("ReduceSum", x, [axis], keepdims=g.pick([0, 1])),
    ])()  # fmt: skip


def _window(g, x, rank):
    size, stride, pads = g.pick([1, 2, 3]), g.pick([1, 2, 3]), g.pick([[0, 0], [1, 1], [0, 1]])
    padding = g.pick([{"pads": pads}, {"pads": pads}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "VALID"}])
    line = g.op("Unsqueeze", g.op("Flatten", x, axis=1), [1]) if rank != 2 else g.op("Unsqueeze", x, [1])
    kind = g.pick(["Conv", "ConvTranspose", "MaxPool", "Resize"])
    if kind == "Resize":
        return g.op(kind, line, "", np.float32([1, 1, g.pick([0.5, 1, 1.1, 1.5, 2])]))
    if kind == "MaxPool":
        return g.op(kind, line, kernel_shape=[size], strides=[stride], ceil_mode=g.pick([0, 1]), **padding)
    return g.op(kind, line, np.ones((1, 1, size), np.float32), strides=[stride], **padding)


def _gather(g, x, rank):
    axis = g.rng.randrange(rank)
    if rank != 2 or g.rng.random() < 0.4:
        return g.op("Gather", x, g.positions(x, axis, g.pick([1, 2]), 0), axis=axis)
    rows = g.op("Mul", g.positions(x, 0, 3, 0), g.dim(x, 1))
    return g.op("Gather", g.op("Flatten", x, axis=2), g.op("Add", g.positions(x, 1, 3, 2), rows))


def _index_tuples(g, x, rank):
    count = g.rng.randint(1, rank)
    lines = [g.positions(x, axis, count, axis) for axis in range(count)]
    if g.rng.random() < 0.6:
        lines[g.rng.randrange(count)] = g.op("Reshape", [g.pick([0, 1, 4, 5, -1])], [1] * count)
    total = lines[0]
    for line in lines[1:]:
        total = g.op("Add", total, line)
    shape = g.op("Shape", total)
    indices = g.op("Concat", *[g.op("Unsqueeze", g.op("Expand", v, shape), [-1]) for v in lines], axis=-1)
    picked = g.op("GatherND", x, indices)
    filled = g.op("ConstantOfShape", g.op("Shape", picked))
    return g.pick([picked, g.op("ScatterND", x, indices, g.pick([g.op("Neg", picked), filled]))])


def _mask(g, x, rank):
    compare = g.pick(["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"])
    mask = g.op(compare, g.positions(x, rank - 1), g.pick([0, -1, 1, g.number(x, rank - 1)]))
    return g.op("Where", mask, x, np.float32(7))


def _body(g, build, inputs=()):
    outer, g.nodes = g.nodes, []
    outputs = [ValueInfoProto(name=name) for name in build()]
    body = helper.make_graph(g.nodes, "body", inputs, outputs)
    g.nodes = outer
    return body


def _branch(g, x, rank):
    test = g.op(g.pick(["Equal", "Less"]), g.number(x, 0, 1), g.pick([[0], [1], [2]]))
    first, second = (_body(g, lambda: [g.op("Neg", g.pick(_PLAIN)(g, x, rank))]) for _ in range(2))
    return g.op("If", test, then_branch=first, else_branch=second)


def _loop(g, x, rank):
    counter, going, carried = g.name(), g.name(), g.name()
    inputs = [
        helper.make_tensor_value_info(counter, TensorProto.INT64, []),
        helper.make_tensor_value_info(going, TensorProto.BOOL, []),
        helper.make_tensor_value_info(carried, TensorProto.FLOAT, None),
    ]
    trips = g.op("Squeeze", g.op("Min", g.dim(x, 0), [2]), [0])
    g.tensors[carried] = g.tensors[x]
    step = g.pick([_slice, _combine, _spread, _reshape, _rearrange])
    body = _body(g, lambda: [g.op("Identity", going), g.op("Neg", step(g, carried, rank))], inputs)
    del g.tensors[carried]
    return g.op("Loop", trips, np.True_, x, body=body)


_PLAIN = [_reshape, _reshape, _reshape, _slice, _slice, _spread, _pad_or_tile, _combine, _rearrange]
_MOTIFS = [*_PLAIN, _spread, _combine, _window, _gather, _index_tuples, _mask, _branch, _loop]


def random_model(seed, motifs=7):
    """Return a model whose outputs are its last tensor and, now and then, earlier ones."""
    grower = _Grower(seed)
    for _ in range(motifs):
        grower.grow()
    made = list(grower.tensors)[len(INPUTS) :] or [grower.op("Neg", "a")]
    model = grower.model([name for name in made if name == made[-1] or grower.rng.random() < 0.4])
    for output in model.graph.output:
        output.type.tensor_type.elem_type = TensorProto.FLOAT
    return model
