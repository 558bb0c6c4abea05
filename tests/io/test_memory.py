import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from onnxfold.io import StagedOutput, load_model
from onnxfold.io.wire import field_header
from onnxfold.ir import derive, dtypes
from onnxfold.pipeline.selection import make_plan
from onnxfold.rewrite import rewrite
from onnxfold.settings.layers import options_from
from tests.io import models
from tests.support import normal, parse

MIB = 1024 * 1024


def peak_while_copying(load, output, weights):
    tracemalloc.start()
    try:
        with StagedOutput(load(), output, weights) as staged:
            return tracemalloc.get_traced_memory()[1], staged.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("weights", ["inline", "external"])
@pytest.mark.parametrize(
    ("dtype", "field", "width", "count"),
    [
        (TensorProto.FLOAT, 9, 4, 1),
        (TensorProto.FLOAT, 4, 4, 1),
        (TensorProto.INT8, 5, 1, 1),
        (TensorProto.FLOAT, 9, 4, 2048),
    ],
    ids=["raw_data", "float_data", "int32_data", "many small"],
)
def test_weights_are_never_held_in_memory(tmp_path, dtype, field, width, count, weights):
    length = 32 * MIB // count
    with open(source := tmp_path / "m.onnx", "wb") as file:
        file.write(models.model_of([]).SerializeToString())
        for index in range(count):
            data = TensorProto(name=f"w{index}", data_type=dtype, dims=[length // width]).SerializeToString()
            data += field_header(field, length)
            for number in (5, 7):
                data = field_header(number, len(data) + length) + data
            file.write(data + bytes(length))
    peak, written = peak_while_copying(lambda: load_model(source), tmp_path / "out.onnx", weights)
    assert written > 32 * MIB > 3 * peak


def test_computed_weights_are_made_one_at_a_time(tmp_path):
    model = load_model(models.model_of([]))
    for index in range(32):
        model.graph.add_constant(f"w{index}", derive(dtypes.UINT8, [MIB], lambda: np.ones(MIB, np.uint8)))
    peak, written = peak_while_copying(lambda: model, tmp_path / "out.onnx", "inline")
    assert written > 32 * MIB > 8 * peak


@pytest.mark.parametrize("corner", [1.0, -np.inf])
def test_a_table_becomes_float16_a_piece_at_a_time(tmp_path, corner):
    table = np.linspace(-3, 3, 8 * MIB, dtype=np.float32).reshape(-1, 64)
    table[-1, -1] = corner
    text = "(int64[N] ids) => (float[N,4] y) { e = Gather(table, ids) y = MatMul(e, w) }"
    onnx.save(parse(text, {"table": table, "w": normal(64, 4)}), tmp_path / "m.onnx")
    model = load_model(tmp_path / "m.onnx")
    plan = make_plan(options_from({"fp16": True}), model.opset)

    def converted():
        rewrite(model, plan)
        return model

    peak, written = peak_while_copying(converted, tmp_path / "out.onnx", "inline")
    assert 17 * MIB > written > 16 * MIB > 2 * peak
    stored = max((value.const for value in model.graph.initializers), key=lambda tensor: tensor.size)
    assert b"".join(stored.chunks()) == table.astype(np.float16).tobytes()
