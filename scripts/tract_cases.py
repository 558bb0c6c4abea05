"""One-node models with known results, and a way to try them in tract, which may abort its process."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from onnxfold.ir import Array

_SECONDS_PER_CASE = 30


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    inputs: list[Array]
    outputs: list[Array]
    base: str = ""  # The name of a case from which this one differs in one respect.

    @property
    def node(self) -> onnx.NodeProto:
        return self.model.graph.node[0]

    def spellings(self) -> Iterator[Case]:
        """Yield the case with weights and shapes as constants, as models have them; then in other ways."""
        for count in dict.fromkeys((1, 0, len(self.inputs))):
            model = onnx.ModelProto.FromString(self.model.SerializeToString())
            graph, outputs = model.graph, list(self.outputs)
            for info, array in zip(graph.input[count:], self.inputs[count:], strict=True):
                graph.initializer.append(numpy_helper.from_array(array, info.name))
            del graph.input[count:]
            for index, info in enumerate(graph.output):
                if self.node.op_type in (
                    "Shape",
                    "Size",
                ):  # The bindings cannot return tract's type for sizes.
                    graph.node.append(
                        helper.make_node("Cast", [info.name], ["sizes"], to=onnx.TensorProto.FLOAT)
                    )
                    info.name, info.type.tensor_type.elem_type = "sizes", onnx.TensorProto.FLOAT
                    outputs[index] = outputs[index].astype(np.float32)
            yield self._replace(model=model, inputs=self.inputs[:count], outputs=outputs)


def onnx_cases() -> Iterator[Case]:
    """Yield ONNX's own tests of one node on tensors, without the empty ones."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = collect_testcases(None)
    for test in tests:
        if test.model is None or not test.data_sets or len(test.model.graph.node) != 1:
            continue
        graph = test.model.graph
        if "_expanded" not in test.name and all(
            v.type.HasField("tensor_type") for v in [*graph.input, *graph.output]
        ):
            inputs, outputs = ([_as_array(item) for item in items] for items in test.data_sets[0])
            if all(array.size for array in [*inputs[:1], *outputs]):
                yield Case(test.name.removeprefix("test_"), test.model, inputs, outputs)


def _as_array(item: Any) -> Array:
    return numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else np.asarray(item)


def recurrent_cases() -> Iterator[Case]:
    """Yield the forms that ONNX's tests lack, each one change away from a plain node."""
    rng = np.random.default_rng(0)
    forms: dict[str, dict[str, Any]] = {
        "plain": {}, "reverse": {"direction": "reverse"}, "bidirectional": {"direction": "bidirectional"},
        "clip": {"clip": 0.5}, "lengths": {}, "initial": {}, "named": {}, "relu": {},
    }  # fmt: skip
    for op, gates, extra in (("RNN", 1, ""), ("GRU", 3, "linear_before_reset"), ("LSTM", 4, "input_forget")):
        for form, attributes in (forms | ({extra: {extra: 1}} if extra else {})).items():
            count = 2 if form == "bidirectional" else 1
            shapes = {
                "X": (4, 2, 3),
                "W": (count, gates * 5, 3),
                "R": (count, gates * 5, 5),
                "B": (count, gates * 10),
            }
            arrays: dict[str, Array] = {
                name: rng.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()
            }
            if form == "lengths":
                arrays["sequence_lens"] = np.array([4, 2], np.int32)
            if form == "initial":
                arrays |= {"": np.zeros(0), "initial_h": rng.standard_normal((1, 2, 5)).astype(np.float32)}
            if form in ("named", "relu"):
                others = {"RNN": [], "GRU": ["Sigmoid"], "LSTM": ["Sigmoid", "Tanh"]}[op]
                attributes = {"activations": [*others, "Relu" if form == "relu" else "Tanh"]}
            node = helper.make_node(op, list(arrays), ["Y", "Y_h"], hidden_size=5, **attributes)
            case = _judged_by_onnxruntime(f"{op} {form}", node, arrays)
            yield case._replace(base=f"{op} {'named' if form == 'relu' else 'plain'}")


def common_cases() -> Iterator[Case]:
    """Yield forms that are common in models, and that ONNX tests only together with rare ones."""
    x = np.linspace(-3, 3, 6, dtype=np.float32).reshape(2, 3)
    scale, zero = np.array([0.07, 0.3], np.float32), np.array([0, 0], np.int8)
    for op, data in (("QuantizeLinear", x), ("DequantizeLinear", (x * 9).astype(np.int8))):
        node = helper.make_node(op, ["x", "scale", "zero"], ["y"], axis=0)
        yield _judged_by_onnxruntime(f"{op} rows", node, {"x": data, "scale": scale, "zero": zero})
    node = helper.make_node("Pad", ["x", "pads"], ["y"])
    yield _judged_by_onnxruntime("Pad int64", node, {"x": np.arange(3), "pads": np.array([1, 2])})


def _judged_by_onnxruntime(name: str, node: onnx.NodeProto, arrays: dict[str, Array]) -> Case:
    def declared(key: str, array: Array) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)

    feed = {key: array for key, array in arrays.items() if key}
    untyped = [onnx.ValueInfoProto(name=key) for key in node.output]
    graph = helper.make_graph([node], name, [declared(*item) for item in feed.items()], untyped)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    for info, array in zip(model.graph.output, outputs, strict=True):
        info.CopyFrom(declared(info.name, array))
    return Case(name, model, list(feed.values()), outputs)


def _try_in_tract(case: Case, path: Path) -> str:
    import tract

    onnx.save(case.model, path)
    try:
        results = tract.onnx().load(path).into_model().into_runnable().run(case.inputs)
        arrays = [result.to_numpy() for result in results]
    except Exception:  # The bindings raise several kinds, for types that they lack too.
        return "refused"
    same = len(arrays) == len(case.outputs) and all(map(_agree, arrays, case.outputs))
    return "right" if same else "wrong"


def _agree(got: Array, want: Array) -> bool:
    if got.shape != want.shape or got.dtype != want.dtype:
        return False
    if got.dtype.kind != "f":
        return bool((got == want).all())
    return bool(np.allclose(got, want, rtol=5e-3, atol=2e-3 if got.itemsize == 2 else 1e-4, equal_nan=True))


def _serve(connection: Any, folder: str) -> None:
    os.environ["RUST_BACKTRACE"] = "0"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # tract prints each panic.
    while True:
        connection.send(_try_in_tract(connection.recv(), Path(folder, "case.onnx")))


class Tract:
    """Runs cases in a child process, and starts another when one dies or hangs."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._start()

    def _start(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        self._child = context.Process(target=_serve, args=(theirs, self._folder.name), daemon=True)
        self._child.start()
        theirs.close()

    def verdict(self, case: Case) -> str:
        """Return "right", "wrong" or "refused"."""
        verdicts = map(self._run, case.spellings())
        return next((verdict for verdict in verdicts if verdict != "refused"), "refused")

    def _run(self, case: Case) -> str:
        self._connection.send(case)
        try:
            if self._connection.poll(_SECONDS_PER_CASE):
                return str(self._connection.recv())
        except EOFError:
            pass
        self._child.kill()
        self._start()
        return "refused"
