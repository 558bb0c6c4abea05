"""The intermediate representation: models, graphs, nodes, values, tensors and dims."""

from onnxfold.ir import dtypes
from onnxfold.ir.dim import Dim, Shape
from onnxfold.ir.dtypes import Array
from onnxfold.ir.graph import Graph
from onnxfold.ir.model import Model
from onnxfold.ir.node import Node
from onnxfold.ir.tensor import ArrayTensor, Tensor, derive
from onnxfold.ir.value import Value

__all__ = [
    "Array",
    "ArrayTensor",
    "Dim",
    "Graph",
    "Model",
    "Node",
    "Shape",
    "Tensor",
    "Value",
    "derive",
    "dtypes",
]
