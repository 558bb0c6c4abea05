"""Families of operators."""

from __future__ import annotations

from onnxfold.ir import Node

# Each output element depends on the same element of the first input alone.
UNARY = frozenset({
    "Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "BitwiseNot", "Cast", "Ceil", "Celu", "Clip",
    "Cos", "Cosh", "Elu", "Erf", "Exp", "Expm1", "Floor", "Gelu", "HardSigmoid", "HardSwish", "IsInf",
    "IsNaN", "LeakyRelu", "Log", "Log1p", "Mish", "Neg", "Not", "Reciprocal", "Relu", "Round", "Selu",
    "Shrink", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign", "Sqrt", "Swish", "Tan", "Tanh",
    "ThresholdedRelu",
})  # fmt: skip

# Elementwise over all inputs, which broadcast as in numpy. Max, Min, Sum and Mean do from opset 8.
BROADCASTING = frozenset({
    "Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater",
    "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod", "Mul", "Or", "Pow", "Sub", "Sum",
    "Where", "Xor",
})  # fmt: skip

# The order of two operands changes no result.
COMMUTATIVE = frozenset({"Add", "And", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Equal", "Mul", "Or", "Xor"})

REDUCTIONS = frozenset({
    "ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin",
    "ReduceProd", "ReduceSum", "ReduceSumSquare",
})  # fmt: skip

# The elements keep their order; only the shape changes.
RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})

RANDOM = frozenset({
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike",
})  # fmt: skip


def is_inference_dropout(node: Node) -> bool:
    """Tell whether a Dropout provably drops nothing."""
    training, ratio = node.input(2), node.input(1)
    return training is None or training.scalar is False or (ratio is not None and ratio.scalar == 0)


def is_pure(node: Node) -> bool:
    """Tell whether the same inputs provably give the same outputs. An unknown operator may draw or count."""
    if node.subgraphs and not all(is_pure(inner) for body in node.subgraphs for inner in body):
        return False
    if node.op == "Dropout":
        return is_inference_dropout(node)
    return node.operator.schema is not None and node.op not in RANDOM
