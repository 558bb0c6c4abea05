"""Forms that one runtime refuses or gets wrong, though it runs another spelling of the same work.

Each is a quirk of that name. docs/targets.md says which runtime has it.
"""

from __future__ import annotations

from collections.abc import Callable

from onnxfold.ir import Node, dtypes
from onnxfold.ops.accessors import given_axes, permutation
from onnxfold.ops.traits import PLAIN_REDUCTIONS, RECURRENT, REDUCTIONS, REORDERING
from onnxfold.tuples import NamedTuple


class Fragile(NamedTuple):
    operators: tuple[str, ...]
    matches: Callable[[Node], object] = lambda node: True
    # Whether a portable run keeps clear of it. It need not where exporters' own spellings fail there too.
    is_avoided: bool = True


def _has_several_axes(node: Node) -> bool:
    return node.inputs[0].const is None and len(given_axes(node) or ()) > 1


def _pads_line_unevenly(conv: Node) -> bool:
    pads = conv.attr("pads", ())
    return len(pads) == 2 and pads[0] != pads[1]


def _has_matrix_bias(gemm: Node) -> bool:
    bias = gemm.input(2)
    return bias is not None and gemm.inputs[1].const is not None and (bias.const is None or bias.rank != 1)


def _leaves_defaults_out(pad: Node) -> bool:
    return "mode" not in pad.attributes or (pad.version >= 11 and pad.input(2) is None)


def _is_exact_gelu(node: Node) -> bool:
    """Match the operator, and the `erf + 1` by which it is recognised when spelt out."""
    if node.op == "Gelu":
        return bool(node.attr("approximate") == "none")
    return any(v.made_by("Erf") for v in node.inputs) and any(v.scalar == 1 for v in node.inputs)


def _applies_constant_to_vector(node: Node) -> bool:
    is_vector = node.output.rank == 1 and node.output.dtype in dtypes.FLOATS
    return is_vector and sum(value.const is None for value in node.inputs) == 1


def _steps_back(node: Node) -> bool:
    return any(step < 0 for step in node.ints("steps", 4) or ())


def _parts_rnn_from_its_layout(node: Node) -> bool:
    """Exporters follow an RNN with a Squeeze of its directions, or with a Transpose and a Reshape."""
    x = node.inputs[0]
    if (maker := x.producer) is None:
        return False
    if maker.op in RECURRENT and x is maker.output:
        is_squeeze = node.op == "Squeeze" and given_axes(node) in ([1], [-3])
        return not is_squeeze and not (node.op == "Transpose" and permutation(node) == [0, 2, 1, 3])
    rnn = maker.inputs[0].producer if maker.op == "Transpose" else None
    if rnn is None or rnn.op not in RECURRENT or maker.inputs[0] is not rnn.output:
        return False
    return node.op != "Reshape" or (node.output.shape or ())[:-1] != (x.shape or ())[:2]


FORMS = {
    "average-of-padding": Fragile(
        ("AveragePool",), lambda node: node.attr("count_include_pad") and any(node.attr("pads", ()))
    ),
    "backward-slice": Fragile(("Slice",), _steps_back),
    "compound-reduction": Fragile(tuple(REDUCTIONS - PLAIN_REDUCTIONS), lambda node: node.input(1)),
    "conv-1d-uneven-pads": Fragile(("Conv",), _pads_line_unevenly),
    "extreme-of-axes": Fragile(("ReduceMax", "ReduceMin"), _has_several_axes),
    "gelu-approximated": Fragile(("Add", "Gelu"), _is_exact_gelu, is_avoided=False),
    "gemm-matrix-bias": Fragile(("Gemm",), _has_matrix_bias),
    "gru-last-state": Fragile(("GRU",), lambda node: node.used_output(1), is_avoided=False),
    "instance-norm-3d": Fragile(("InstanceNormalization",), lambda node: node.inputs[0].rank == 3, False),
    "integer-clip": Fragile(("Clip",), lambda node: node.output.dtype in dtypes.INTEGERS),
    "log-softmax-underflow": Fragile(("LogSoftmax",)),
    "mish": Fragile(("Mish",)),
    "pad-defaults": Fragile(("Pad",), _leaves_defaults_out, is_avoided=False),
    "reflect-pad-rank": Fragile(
        ("Pad",), lambda node: node.attr("mode") == "reflect" and node.inputs[0].rank in (1, 2, 3)
    ),
    "rnn-layout": Fragile((*REORDERING, *REDUCTIONS, "Gather", "Slice", "Split"), _parts_rnn_from_its_layout),
    # From opset 23 it stands beside Attention, which such runtimes lack anyway.
    "shape-of-some-axes": Fragile(("Shape",), lambda node: node.attributes and node.version < 23),
    "softsign": Fragile(("Softsign",)),
    "space-to-depth": Fragile(("SpaceToDepth",)),
    "unsqueeze-axes": Fragile(("Unsqueeze",), _has_several_axes),
    "vector-arithmetic": Fragile(("Add", "Div", "Mul", "Sub"), _applies_constant_to_vector, is_avoided=False),
}

_BY_OPERATOR: dict[str, list[str]] = {}
for _name, _form in FORMS.items():
    for _op in _form.operators:
        _BY_OPERATOR.setdefault(_op, []).append(_name)


def forms_of(node: Node) -> list[str]:
    """Name the quirks that this node would meet."""
    return [name for name in _BY_OPERATOR.get(node.op, ()) if FORMS[name].matches(node)]
