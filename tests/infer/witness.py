"""Compare inferred facts with the tensors that onnxruntime really computes."""

import math

import numpy as np
import onnx
import pytest

from onnxfold.infer import Inference
from onnxfold.ir import dtypes
from onnxfold.ir.dim import Poly
from onnxfold.ir.from_proto import model_from_proto
from scripts.runtime_version import IS_OLD_RUNTIME
from tests.support import session

makes_empty_tensors = pytest.mark.skipif(IS_OLD_RUNTIME, reason="this onnxruntime may crash on them")

FUNCTIONS = {
    "div": lambda a, b: a // b,
    "min": min,
    "max": max,
    "broadcast": lambda *sizes: max(sizes) if min(sizes) else 0,
    "nonzero_or": lambda size, fallback: size or fallback,
}


def evaluate(dim, sizes):
    """Compute a dim from its symbols' values, by the definitions and with no simplifying."""
    if not isinstance(dim, Poly):
        return dim
    return sum(
        factor * math.prod(evaluate_atom(atom, sizes) for atom in monomial)
        for monomial, factor in dim.terms.items()
    )


def evaluate_atom(atom, sizes):
    found = FUNCTIONS[atom.kind](*[evaluate(d, sizes) for d in atom.operands]) if atom.kind else sizes[atom]
    assert atom.low <= found <= atom.high, f"{atom} is {found}, outside its bounds"
    return found


def inferred(proto, **options):
    model = model_from_proto(proto)
    Inference(model, **options).infer_all()
    return model


def run_if_accepted(loaded, feed):
    try:
        return loaded.run(None, feed)
    except Exception as error:
        if "ONNXRuntimeError" not in str(error):
            raise
        return None


def _breaks_specification(node, tensors):
    """onnxruntime lets two things pass on empty tensors that the specification forbids."""
    if node.op not in ("Concat", "Reshape"):
        return False
    inputs = [tensors[value.name] if value.const is None else value.array for value in node.inputs]
    if node.op == "Reshape":
        return bool(node.attr("allowzero")) and 0 in inputs[1] and -1 in inputs[1]
    return len({tuple(np.delete(tensor.shape, node.attr("axis"))) for tensor in inputs}) > 1


class Witness:
    """A model in which every value of the main graph is an output."""

    def __init__(self, proto):
        exposed = onnx.ModelProto()
        exposed.CopyFrom(proto)
        del exposed.graph.output[:], exposed.graph.value_info[:]
        self.names = [name for node in proto.graph.node for name in node.output if name]
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.names)
        self.session = session(exposed)
        self.model = inferred(exposed)
        self.values = {value.name: value for value in self.model.graph.values()}

    def check(self, feed):
        """Assert that every fact holds on this run. Return False if the model refuses the feed."""
        found = run_if_accepted(self.session, feed)
        if found is None:
            return False
        tensors = feed | dict(zip(self.names, found, strict=True))
        if any(_breaks_specification(node, tensors) for node in self.model.graph):
            return False
        claims = []
        for name, tensor in tensors.items():
            value = self.values[name]
            if not isinstance(tensor, np.ndarray) or value.container is not None:
                continue
            if value.dtype in dtypes.FLOATS | dtypes.INTEGERS | {dtypes.BOOL}:
                assert value.dtype == dtypes.from_numpy(tensor.dtype), f"{value} is {tensor.dtype}"
            if value.shape is not None:
                assert len(value.shape) == tensor.ndim, f"{value} is {tensor.shape}"
                claims += [(value, *pair) for pair in zip(value.shape, tensor.shape, strict=True)]
            if value.symbolic is not None:
                claims += [(value, *pair) for pair in zip(value.symbolic, map(int, tensor.flat), strict=True)]
        sizes = {}
        for _, dim, real in claims:
            if isinstance(dim, Poly) and dim.atom is not None and not dim.atom.kind:
                sizes.setdefault(dim.atom, real)
        for value, dim, real in claims:
            if isinstance(dim, Poly) and not dim.symbols <= sizes.keys():
                continue  # No tensor shows that symbol by itself.
            assert evaluate(dim, sizes) == real, f"{value} = {value.symbolic}: {dim} is {real}, at {sizes}"
        return True
