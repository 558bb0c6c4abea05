"""What `ops/axes.py` says of each operator holds in onnxruntime, in every version of the operator."""

import numpy as np
import pytest
from onnx import TensorProto, defs, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from onnxfold.ir.from_proto import model_from_proto
from onnxfold.ops import traits
from onnxfold.ops.axes import ALONG_AXES, acted_axes, acts_on_trailing_axes, data_inputs, with_axes
from tests.support import assert_same, parse, run

SHAPE = (3, 4, 5, 6)
RANK = len(SHAPE)
KNOWN = ALONG_AXES | traits.ELEMENTWISE | traits.POOLS | traits.GLOBAL_POOLS | {"PRelu"}
SCHEMAS = [s for s in defs.get_all_schemas_with_history() if s.name in KNOWN and not s.domain]
TYPES = {"float": np.float32, "uint32": np.uint32, "int32": np.int32, "bool": np.bool_}
REQUIRED = {"Cast": {"to": TensorProto.INT32}, "BitShift": {"direction": "LEFT"}, "Mod": {"fmod": 1}}


class Case:
    """One node with random axes. Its data are inputs of the model, and its other operands constants."""

    def __init__(self, schema, rng):
        self.schema, self.rng, self.op = schema, rng, schema.name
        self.opset = max(schema.since_version, 7)
        self.attributes, self.constants, self.outputs = dict(REQUIRED.get(self.op, {})), {}, 1
        is_joint = self.op in traits.BROADCASTING or self.op in ("Concat", "PRelu")
        self.data = [self._tensor(i) for i in range(max(schema.min_input, 2) if is_joint else 1)]
        self.axes = self._choose_axes()

    def _tensor(self, index):
        allowed = self.schema.inputs[min(index, len(self.schema.inputs) - 1)].types
        dtype = next(dtype for name, dtype in TYPES.items() if f"tensor({name})" in allowed)
        numbers = self.rng.normal(size=SHAPE)
        return (numbers if dtype is np.float32 else abs(numbers) * 2 // 1).astype(dtype)

    def _give(self, name, numbers, dtype=np.int64):
        if name in self.schema.attributes:
            self.attributes[name] = np.asarray(numbers).tolist()
        else:
            index = [formal.name.lower() for formal in self.schema.inputs].index(name)
            self.constants[index] = np.asarray(numbers, dtype)

    def _written(self, axes):
        return [axis - RANK * (self.opset >= 11 and self.rng.random() < 0.5) for axis in axes]

    def _choose_axes(self):
        op, rng, every = self.op, self.rng, list(range(RANK))
        some, is_listed = rng.permutation(RANK)[: rng.integers(1, 4)].tolist(), rng.random() < 0.7
        if op in traits.POOLS | traits.GLOBAL_POOLS:
            self.attributes = {"kernel_shape": [2, 3]} if op in traits.POOLS else {}
            return [2, 3]
        if op not in ALONG_AXES:
            return []
        if op == "Tile":
            self._give("repeats", rng.integers(1, 4, RANK))
            return every
        if op == "Slice":
            axes, dtype = some if is_listed else every[: len(some)], rng.choice([np.int32, np.int64])
            self._give("starts", rng.integers(0, 2, len(axes)), dtype)
            self._give("ends", rng.integers(2, 4, len(axes)), dtype)
            if is_listed:
                self._give("axes", self._written(axes), dtype)
            return axes
        if op == "Pad" or op in traits.REDUCTIONS:
            is_listed = is_listed and (op != "Pad" or self.opset >= 18)
            if is_listed:
                self._give("axes", self._written(some))
            if op == "Pad":
                self._give("pads", rng.integers(0, 3, 2 * len(some if is_listed else every)))
            return some if is_listed else every
        return self._choose_one_axis(some[0])

    def _choose_one_axis(self, axis):
        self._give("axis", self._written([axis])[0], np.int32)
        if self.op == "Gather":
            self._give("indices", [2, 0])
        elif self.op == "Split":
            self._give("split", [1, SHAPE[axis] - 1])
            self.outputs = 2
        elif self.op in traits.LAYER_NORMS:
            self._give("scale", self.rng.normal(size=SHAPE[axis:]), np.float32)
        is_trailing = self.op in traits.LAYER_NORMS or (self.op in traits.SOFTMAXES and self.opset < 13)
        return list(range(axis, RANK)) if is_trailing else [axis]

    def model(self, data):
        count = max(len(data), max(self.constants, default=0) + 1)
        inputs = [f"x{i}" if i < len(data) or i in self.constants else "" for i in range(count)]
        outputs = [f"y{i}" for i in range(self.outputs)]
        graph = helper.make_graph(
            [helper.make_node(self.op, inputs, outputs, **self.attributes)],
            "g",
            [
                helper.make_tensor_value_info(f"x{i}", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for i, x in enumerate(data)
            ],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [numpy_helper.from_array(array, f"x{i}") for i, array in self.constants.items()],
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])

    def results(self, change=lambda x: x):
        data = [np.ascontiguousarray(change(x)) for x in self.data]
        return run(self.model(data), {f"x{i}": x for i, x in enumerate(data)})


def node_of(model, shape=SHAPE):
    graph = model_from_proto(model).graph
    for value in graph.inputs:
        value.shape = shape
    return next(iter(graph))


def assert_other_axes_are_free(case, results):
    def picked(x):
        for axis in set(range(RANK)) - set(case.axes):
            x = x.take([2, 0], axis)
        return x

    assert_same([picked(y) for y in results], case.results(picked))


def assert_axes_can_move(case, node, results):
    free = case.axes[0] if acts_on_trailing_axes(node) else RANK
    perm = [*case.rng.permutation(free).tolist(), *range(free, RANK)]
    spelling = with_axes(node, [perm.index(axis) for axis in case.axes])
    case.attributes |= spelling.attributes
    case.constants |= spelling.inputs
    assert_same([y.transpose(perm) for y in results], case.results(lambda x: x.transpose(perm)))


@pytest.mark.parametrize("op", sorted({schema.name for schema in SCHEMAS}))
def test_the_axes_of_each_operator(op):
    versions = sorted((s for s in SCHEMAS if s.name == op), key=lambda schema: schema.since_version)
    tried = 0
    for schema in versions:
        if defs.get_schema(op, max(schema.since_version, 7)).since_version != schema.since_version:
            continue
        for seed in range(6 if op in ALONG_AXES else 1):
            case = Case(schema, np.random.default_rng([seed, schema.since_version]))
            node = node_of(case.model(case.data))
            assert acted_axes(node) == case.axes
            assert len(data_inputs(node)) == len(case.data)
            try:
                results = case.results()
            except (NoKernel, Fail) as error:
                assert isinstance(error, NoKernel) or "official support" in str(error).lower()
                break
            assert_other_axes_are_free(case, results)
            if op in ALONG_AXES:
                assert_axes_can_move(case, node, results)
            tried += 1
    if not tried:
        pytest.skip("the installed onnxruntime runs no version of it")


@pytest.mark.parametrize(
    ("text", "shape", "axes"),
    [
        ("y = Softmax<axis=-1>(x)", None, [-1]),
        ("y = LayerNormalization<axis=-2>(x, x)", None, [-2, -1]),
        ("y = LayerNormalization<axis=1>(x, x)", None, None),
        ("y = ReduceSum(x)", None, None),
        ("y = ReduceSum<noop_with_empty_axes=1>(x)", SHAPE, None),
        ("y = ReduceSum(x, fed)", SHAPE, None),
        ("y = ReduceSum(x, twice)", SHAPE, None),
        ("y = Softmax<axis=4>(x)", SHAPE, None),
        ("y = LayerNormalization<axis=-5>(x, x)", SHAPE, None),
        ("y = Tile(x, fed)", SHAPE, None),
        ("y = Tile(x, twice)", SHAPE, None),
        ("y, at = MaxPool<kernel_shape=[2,2]>(x)", SHAPE, None),
        ("y = Transpose(x)", SHAPE, None),
    ],
)
def test_what_is_unknown_or_invalid(text, shape, axes):
    model = parse(f"(float x, int64 fed) => (float y) {{ {text} }}", {"twice": [1, -3]})
    assert acted_axes(node_of(model, shape)) == axes
