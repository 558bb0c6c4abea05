import tracemalloc

import numpy as np
import pytest
from onnx import TensorProto

from onnxfold.io import StagedOutput, load_model
from onnxfold.io.wire import field_header
from onnxfold.ir import derive, dtypes
from tests.io import models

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
