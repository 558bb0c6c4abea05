"""Models that hold tensors in every place and encoding, and ways to save and compare them."""

from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import TensorProto, helper, numpy_helper

from onnxfold.io import StagedOutput, load_model

FLOAT = TensorProto.FLOAT
OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
UNKNOWN_FIELD = b"\xba\x3e\x03new"  # Field 999.


def floats(name, size=300, seed=0):
    return numpy_helper.from_array(
        np.random.default_rng([seed, *name.encode()]).random(size, np.float32), name
    )


def info(name, *shape, dtype=FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def model_of(nodes, initializers=(), inputs=(), outputs=(), **fields):
    graph = helper.make_graph(nodes, "main", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=OPSETS, ir_version=10, **fields)


def adder(size=5000, seed=0, count=2):
    """y = x + w0 + w1 + ..."""
    names = ["x", *(f"sum{i}" for i in range(count - 1)), "y"]
    nodes = [helper.make_node("Add", [names[i], f"w{i}"], [names[i + 1]]) for i in range(count)]
    weights = [floats(f"w{i}", size, seed) for i in range(count)]
    return model_of(nodes, weights, [info("x", size)], [info("y", size)], doc_string=f"seed {seed}")


def function(name, nodes, attributes=()):
    return helper.make_function("local", name, ["a"], ["b"], nodes, OPSETS, attributes)


def call(name, source="a", result="b", **attributes):
    return helper.make_node(name, [source], [result], domain="local", **attributes)


def runnable(size=5000):
    """Weights in an initializer, a Constant, both kinds inside a branch, a function and a sparse tensor."""

    def constant(name):
        return helper.make_node("Constant", [], [name], value=floats(name, size))

    def branch(name):
        nodes = [constant(f"{name}_c"), helper.make_node("Sum", ["x", f"{name}_c", f"{name}_w"], [name])]
        return helper.make_graph(nodes, name, [], [info(name, size)], [floats(f"{name}_w", size)])

    nodes = [
        constant("c"),
        helper.make_node("If", ["flag"], ["picked"], then_branch=branch("yes"), else_branch=branch("no")),
        call("Shift", "picked", "shifted"),
        helper.make_node("Sum", ["shifted", "c", "w", "typed", "sparse"], ["total"]),
        helper.make_node("Reshape", ["total", "shape"], ["y"]),
    ]
    weights = [
        floats("w", size),
        helper.make_tensor("typed", FLOAT, [size], np.linspace(0, 1, size).tolist()),
        numpy_helper.from_array(np.array([2, -1], np.int64), "shape"),
    ]
    shift = function("Shift", [constant("k"), helper.make_node("Add", ["a", "k"], ["b"])])
    inputs = [info("x", size), info("flag", dtype=TensorProto.BOOL)]
    model = model_of(nodes, weights, inputs, [info("y", 2, size // 2)], functions=[shift])
    indices = numpy_helper.from_array(np.arange(size // 2) * 2, "indices")
    model.graph.sparse_initializer.add(values=floats("sparse", size // 2), indices=indices, dims=[size])
    return model


def typed_tensor(dtype, size, seed=0):
    """Return a tensor of any numeric type in its typed field, with values over the type's whole range."""
    rng = np.random.default_rng([seed, dtype])
    kind = helper.tensor_dtype_to_np_dtype(dtype)
    name = TensorProto.DataType.Name(dtype)
    tensor = TensorProto(name=name, data_type=dtype, dims=[size])
    field = helper.tensor_dtype_to_field(dtype)
    if field in ("float_data", "double_data"):
        values = rng.normal(size=size * (2 if kind.kind == "c" else 1))
    elif name == "BOOL" or "FLOAT6" in name:
        values = rng.integers(0, 2 if name == "BOOL" else 64, size)
    elif name.endswith(("INT4", "INT2", "4E2M1")):
        values = rng.integers(0, 256, -(-size // (4 if name.endswith("2") else 2)))
        values[-1] &= 3  # The bits past the last element are zeros.
    else:
        integer = kind if kind.kind in "iu" else np.dtype(f"u{kind.itemsize}")
        values = np.frombuffer(rng.bytes(size * kind.itemsize), integer)
        values = values >> rng.integers(0, 8 * kind.itemsize, size).astype(integer)
    getattr(tensor, field).extend(values.tolist())
    return tensor


def everything():
    """`runnable`, plus what no runtime needs and an optimizer must still keep."""
    model = runnable(600)
    graph = model.graph
    sparse = graph.sparse_initializer[0]
    body = helper.make_graph([], "body", [], [info("inner", 300)], [floats("inner")])
    attributes = {"one": floats("one"), "many": [floats("a"), floats("b")], "bodies": [body, body]}
    graph.node.append(helper.make_node("Mystery", ["y"], ["z"], sparse=sparse, **attributes))
    graph.initializer.extend(typed_tensor(dtype, 1100) for dtype in (TensorProto.INT8, TensorProto.FLOAT16))
    graph.initializer.append(helper.make_tensor("words", TensorProto.STRING, [200], [b"w\xffrd!!"] * 200))
    graph.initializer.append(TensorProto(name="future", data_type=99, dims=[7], raw_data=b"f" * 2000))
    graph.initializer[0].doc_string = "a weight"
    graph.initializer[1].metadata_props.add(key="unit", value="m")
    graph.value_info.append(info("stale", 1, 2, 3))
    model.functions[0].attribute_proto.append(helper.make_attribute("default", floats("default")))
    model.training_info.add().initialization.CopyFrom(body)
    model.metadata_props.add(key="author", value="location")
    constant = graph.node[0]
    for part in (model, graph, constant, constant.attribute[0], constant.attribute[0].t, *graph.initializer):
        part.MergeFromString(UNKNOWN_FIELD)
    return model


def tensors_in(message):
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for item in [value] if isinstance(value, Message) else value:
                yield from tensors_in(item)


def save(model, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def save_external(model, path, location=None, gap=0):
    """Move every `raw_data` out, wherever it is. `location` names a file, or gives one for an index."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for index, tensor in enumerate(t for t in tensors_in(model) if t.HasField("raw_data")):
        name = location(index) if callable(location) else location or f"{path.name}.data"
        (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
        with open(path.parent / name, "ab") as file:
            file.write(bytes(gap))
            entries = {"location": name, "offset": file.tell(), "length": file.write(tensor.raw_data)}
        tensor.ClearField("raw_data")
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in entries.items():
            tensor.external_data.add(key=key, value=str(value))
    return save(model, path)


def normalized(model, folder=None):
    """Return a model's bytes with all external data read in, by none of the code under test."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in tensors_in(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            start, length = int(entries["offset"]), int(entries["length"])
            tensor.raw_data = (folder / entries["location"]).read_bytes()[start : start + length]
            del tensor.external_data[:]
        tensor.ClearField("data_location")
    return model.SerializeToString()


def contents(path):
    return normalized(onnx.ModelProto.FromString(path.read_bytes()), path.parent)


def copy_model(source, output, weights="auto", **options):
    with StagedOutput(load_model(source, **options), output, weights) as staged:
        staged.commit()
    return output


def listing(folder: Path):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))
