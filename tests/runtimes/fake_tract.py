"""Stands in for tract. It computes with onnxruntime, but for the operators in `faults.json` beside it.

A fault is "refuse", "name" (refuse, and name the node), "crash", "hang", a factor on the result,
or a list of an operator and a number to apply to it.
`Op>Reader` is about an operator whose result that reader takes.
"""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
from onnx import helper, load, numpy_helper

FAULTS = json.loads(Path(__file__).with_name("faults.json").read_text())


def version():
    return "0.0.1"


def onnx():
    return SimpleNamespace(load=Model)


class Model:
    def __init__(self, path):
        model = load(path)
        graph = model.graph
        for node in list(graph.node):
            readers = [
                f"{node.op_type}>{other.op_type}" for other in graph.node if node.output[0] in other.input
            ]
            fault = next((FAULTS[key] for key in (node.op_type, *readers) if key in FAULTS), None)
            if fault == "crash":
                os.abort()
            elif fault == "hang":
                time.sleep(600)
            elif fault in ("refuse", "name"):
                raise RuntimeError(f'Failed at #1 "{node.name}"' if fault == "name" else "Unimplemented")
            elif fault is not None:
                name, node.output[0] = node.output[0], f"{node.output[0]}_true"
                op, number = fault if isinstance(fault, list) else ("Mul", fault)
                graph.initializer.append(numpy_helper.from_array(np.float32(number), f"{name}_operand"))
                graph.node.append(helper.make_node(op, [node.output[0], f"{name}_operand"], [name]))
        self._session = onnxruntime.InferenceSession(model.SerializeToString())

    def output_count(self):
        return 0

    def input_fact(self, index):
        return "f32"

    def into_model(self):
        return self

    into_runnable = into_model

    def run(self, arrays):
        feed = {info.name: array for info, array in zip(self._session.get_inputs(), arrays, strict=True)}
        return [SimpleNamespace(to_numpy=result.copy) for result in self._session.run(None, feed)]
